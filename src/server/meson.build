sources += files('admissions.cpp', 'environment.cpp', 'metrics.cpp', 'placement.cpp', 'server.cpp', 'service.cpp')
