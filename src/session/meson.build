sources += files(
  'enrolment.cpp',
  'formation.cpp',
  'groups.cpp',
  'peer_session.cpp',
  'session.cpp',
  'session_core.cpp',
  'step_leader.cpp',
)
