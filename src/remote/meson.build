sources += files('pool.cpp', 'scheduler.cpp', 'workers.cpp')
