sources += files(
  'cluster.cpp',
  'command_line.cpp',
  'descendants.cpp',
  'keeper.cpp',
  'launch.cpp',
  'relay.cpp',
  'run.cpp',
  'terminal.cpp',
  'values.cpp',
  'worker.cpp',
)
private_deps += dependency('CLI11', include_type: 'system')
