model_test = executable(
  'model_test',
  files('checkpoint_test.cpp', 'handles_test.cpp', 'loading_test.cpp', 'variables_test.cpp'),
  cpp_args: '-DCOTERIE_PROGRAM="@0@"'.format(coterie_program.full_path()),
  dependencies: test_deps,
  override_options: test_options + ['unity=on'],
)
test('model', model_test, depends: coterie_program, suite: 'threads', timeout: 300)
