sources += files('channel_table.cpp', 'inflow.cpp', 'mailbox.cpp', 'outflow.cpp', 'rendezvous.cpp', 'resources.cpp')
sources += files('step_set.cpp')
