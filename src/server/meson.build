sources += files(
  'admissions.cpp',
  'environment.cpp',
  'head.cpp',
  'local_workers.cpp',
  'long_waits.cpp',
  'metrics.cpp',
  'placement.cpp',
  'server.cpp',
  'service.cpp',
)
