sources += files(
  'agreement.cpp',
  'collective.cpp',
  'formation.cpp',
  'group.cpp',
  'group_engine.cpp',
  'groups.cpp',
  'plan.cpp',
  'reduce.cpp',
)
