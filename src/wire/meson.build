sources += files(
  'brief.cpp',
  'control_codec.cpp',
  'decode.cpp',
  'encode.cpp',
  'monitoring_codec.cpp',
  'peer_codec.cpp',
  'schemas.cpp',
)
sources += schema_headers
private_deps += [dependency('capnp-rpc', include_type: 'system'), declare_dependency(include_directories: schema_include)]
