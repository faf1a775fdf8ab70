capnp = find_program('capnp')
capnp_prefix = dependency('capnp').get_variable(pkgconfig: 'includedir')

schemas = custom_target(
  'schemas',
  input: ['common.capnp', 'control.capnp', 'data.capnp'],
  output: [
    'common.capnp.h',
    'common.capnp.c++',
    'control.capnp.h',
    'control.capnp.c++',
    'data.capnp.h',
    'data.capnp.c++',
  ],
  command: [
    capnp,
    'compile',
    '--output=' + find_program('capnpc-c++').full_path() + ':@OUTDIR@',
    '--src-prefix=@CURRENT_SOURCE_DIR@',
    '--import-path=' + capnp_prefix,
    '@INPUT@',
  ],
)

schema_headers = [schemas[0], schemas[2], schemas[4]]

# A system directory, so that neither the compiler nor the linter judges generated code.
schema_include = include_directories('.', is_system: true)
