sources += files('environment.cpp', 'placing.cpp', 'server.cpp', 'service.cpp')
