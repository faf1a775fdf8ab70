sources += schema_headers
sources += files(
  'control.cpp',
  'control_codec.cpp',
  'decode.cpp',
  'encode.cpp',
  'frames.cpp',
  'handshake.cpp',
  'link.cpp',
  'loans.cpp',
  'mesh.cpp',
  'mesh_dial.cpp',
  'oversight_codec.cpp',
  'peer_codec.cpp',
  'peers.cpp',
  'resolve.cpp',
  'schemas.cpp',
  'shared_memory.cpp',
  'tcp.cpp',
  'transport.cpp',
)
private_deps += [
  dependency('capnp-rpc', include_type: 'system'),
  dependency('libcrypto', include_type: 'system'),
  declare_dependency(include_directories: schema_include),
]
