sources += files('session.cpp')
