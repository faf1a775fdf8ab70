sources += files('buffer.cpp', 'lease.cpp', 'mapping.cpp')
