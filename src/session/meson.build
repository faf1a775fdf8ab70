sources += files(
  'executor_host.cpp',
  'flush.cpp',
  'peer_session.cpp',
  'session.cpp',
  'session_core.cpp',
  'step_leader.cpp',
  'trace_collector.cpp',
)
