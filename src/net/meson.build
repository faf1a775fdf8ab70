sources += schema_headers
sources += files(
  'brief.cpp',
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
  'tls_credentials.cpp',
  'tls_engine.cpp',
  'tls_stream.cpp',
  'transport.cpp',
)
openssl = [
  dependency('libssl', version: '>=3.0', include_type: 'system'),
  dependency('libcrypto', version: '>=3.0', include_type: 'system'),
]
private_deps += openssl + [
  dependency('capnp-rpc', include_type: 'system'),
  declare_dependency(include_directories: schema_include),
]
