sources += files('buffer.cpp', 'headroom.cpp', 'lease.cpp', 'mapping.cpp')
