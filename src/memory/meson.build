sources += files('buffer.cpp', 'mapping.cpp')
