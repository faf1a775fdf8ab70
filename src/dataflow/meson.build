sources += files(
  'executor.cpp',
  'handle_table.cpp',
  'install.cpp',
  'launch.cpp',
  'local_device.cpp',
  'oversight.cpp',
  'recorder.cpp',
  'routine.cpp',
)
