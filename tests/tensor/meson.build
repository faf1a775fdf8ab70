tensor_test = executable(
  'tensor_test',
  files(
    'data_dir_test.cpp',
    'interop_test.cpp',
    'npy_test.cpp',
    'safetensors_test.cpp',
    'storage_test.cpp',
    'tensor_test.cpp',
    'xtensor_test.cpp',
  ),
  dependencies: test_deps + [xtensor],
  override_options: test_options,
)
test('tensor', tensor_test, timeout: 120)
