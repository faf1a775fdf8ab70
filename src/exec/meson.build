sources += files('executor.cpp', 'handle_table.cpp', 'launch.cpp')
