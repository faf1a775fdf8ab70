sources += files('admissions.cpp', 'environment.cpp', 'metrics.cpp', 'placing.cpp', 'server.cpp', 'service.cpp')
