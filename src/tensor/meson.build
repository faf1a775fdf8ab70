sources += files('attribute.cpp', 'buffer.cpp', 'dtype.cpp', 'shape.cpp', 'tensor.cpp')
