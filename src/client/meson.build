sources += files('context.cpp', 'device.cpp', 'driver.cpp', 'handle.cpp', 'join.cpp', 'member.cpp', 'outbox.cpp', 'update.cpp')
