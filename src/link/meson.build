sources += files(
  'frame_reader.cpp',
  'frame_writer.cpp',
  'handshake.cpp',
  'handshake_io.cpp',
  'link.cpp',
  'link_calls.cpp',
  'loans.cpp',
  'shared_memory_upgrade.cpp',
)
