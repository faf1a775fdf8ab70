sources += files('attribute.cpp', 'buffer.cpp', 'dtype.cpp', 'npy.cpp', 'npy_header.cpp', 'shape.cpp', 'tensor.cpp')
