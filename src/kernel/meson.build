sources += files('registry.cpp', 'standard.cpp')
