sources += files('exchange.cpp', 'inflow.cpp', 'mailbox.cpp', 'outflow.cpp', 'rendezvous.cpp', 'resources.cpp')
