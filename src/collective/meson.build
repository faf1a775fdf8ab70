sources += files('agreement.cpp', 'circle.cpp', 'collective.cpp', 'group.cpp', 'plan.cpp', 'reduce.cpp')
