sources += files('error.cpp', 'threads.cpp', 'version.cpp')
