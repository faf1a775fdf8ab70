sources += files('address_exchange.cpp', 'mesh.cpp', 'mesh_dial.cpp', 'peers.cpp')
