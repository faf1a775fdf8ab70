sources += files('command_line.cpp', 'run.cpp', 'terminal.cpp', 'values.cpp', 'worker.cpp')
private_deps += dependency('CLI11', include_type: 'system')
