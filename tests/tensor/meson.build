tensor_test = executable(
  'tensor_test',
  files('npy_test.cpp', 'storage_test.cpp', 'tensor_test.cpp', 'xtensor_test.cpp'),
  dependencies: test_deps + [xtensor],
  override_options: test_options,
)
test('tensor', tensor_test)
