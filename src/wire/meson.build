sources += files('control_codec.cpp', 'data_codec.cpp', 'schemas.cpp')
sources += schema_headers
private_deps += [dependency('capnp', include_type: 'system'), declare_dependency(include_directories: schema_include)]
