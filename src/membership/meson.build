sources += files(
  'address_exchange.cpp',
  'context_membership.cpp',
  'greeting.cpp',
  'heartbeats.cpp',
  'link_retirement.cpp',
  'link_table.cpp',
  'membership.cpp',
  'peer_membership.cpp',
)
