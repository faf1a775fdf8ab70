server_test = executable(
  'server_test',
  files('calls_test.cpp', 'monitoring_test.cpp', 'server_test.cpp'),
  dependencies: [test_deps, dependency('kj-async', include_type: 'system')],
  override_options: test_options,
)
test('server', server_test, timeout: 180)
