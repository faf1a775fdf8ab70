sources += files('barrier_table.cpp', 'key_table.cpp', 'store.cpp', 'store_host.cpp')
