sources += files(
  'channel_table.cpp',
  'inflow.cpp',
  'mailbox.cpp',
  'outflow.cpp',
  'rendezvous.cpp',
  'resources.cpp',
  'step_set.cpp',
)
sources += files('step_set.cpp')
