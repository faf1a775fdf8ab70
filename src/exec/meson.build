sources += files('executor.cpp', 'handle_table.cpp', 'install.cpp', 'launch.cpp', 'routine.cpp')
