sources += files('control.cpp', 'frames.cpp', 'handshake.cpp', 'link.cpp', 'loans.cpp')
