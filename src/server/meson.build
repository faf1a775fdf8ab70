sources += files(
  'admissions.cpp',
  'environment.cpp',
  'long_waits.cpp',
  'metrics.cpp',
  'placement.cpp',
  'server.cpp',
  'service.cpp',
)
