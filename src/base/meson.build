sources += files(
  'async.cpp',
  'awaiter.cpp',
  'clock.cpp',
  'error.cpp',
  'lane.cpp',
  'loop.cpp',
  'promise.cpp',
  'runtime.cpp',
  'scope.cpp',
  'strand.cpp',
  'threads.cpp',
  'version.cpp',
)
