cluster_test = executable(
  'cluster_test',
  files('cluster_spec_test.cpp', 'names_test.cpp', 'place_test.cpp'),
  dependencies: test_deps,
  override_options: test_options,
)
test('cluster', cluster_test)
