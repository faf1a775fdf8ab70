sources += files('placing.cpp', 'server.cpp', 'service.cpp')
