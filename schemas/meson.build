capnp_prefix = dependency('capnp', kwargs: needed).get_variable(pkgconfig: 'includedir')
capnp = find_program('capnp', required: false)
if not capnp.found()
  error('The compiler capnp is missing. ' + how_to_install)
endif

schemas = custom_target(
  'schemas',
  input: 'control.capnp',
  output: ['control.capnp.h', 'control.capnp.c++'],
  command: [
    capnp,
    'compile',
    '--output=' + find_program('capnpc-c++').full_path() + ':@OUTDIR@',
    '--src-prefix=@CURRENT_SOURCE_DIR@',
    '--import-path=' + capnp_prefix,
    '@INPUT@',
  ],
)

schema_headers = [schemas[0]]

# A system directory, so that neither the compiler nor the linter judges generated code.
schema_include = include_directories('.', is_system: true)
