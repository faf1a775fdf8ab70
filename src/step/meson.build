sources += files('exchange.cpp', 'inflow.cpp', 'outflow.cpp', 'rendezvous.cpp')
