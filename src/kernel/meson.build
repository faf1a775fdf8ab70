sources += files('registry.cpp')
