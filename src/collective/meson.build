sources += files(
  'agreement.cpp',
  'collective.cpp',
  'engine_table.cpp',
  'formation.cpp',
  'group.cpp',
  'group_aborts.cpp',
  'group_engine.cpp',
  'group_table.cpp',
  'list_table.cpp',
  'plan.cpp',
  'reduce.cpp',
  'split.cpp',
)
