sources += files('server.cpp', 'service.cpp')
