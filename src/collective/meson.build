sources += files(
  'agreement.cpp',
  'circle.cpp',
  'collective.cpp',
  'formation.cpp',
  'group.cpp',
  'groups.cpp',
  'plan.cpp',
  'reduce.cpp',
)
