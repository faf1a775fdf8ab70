sources += files('peer_session.cpp', 'session.cpp', 'session_core.cpp', 'step_leader.cpp')
