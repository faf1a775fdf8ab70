sources += files('enrolment.cpp', 'mesh.cpp', 'mesh_dial.cpp', 'peers.cpp')
