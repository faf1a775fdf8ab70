sources += files('reduce.cpp')
