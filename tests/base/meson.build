base_test = executable('base_test', files('async_test.cpp', 'drive_test.cpp', 'offload_test.cpp'), dependencies: test_deps, override_options: test_options)
test('base', base_test, suite: 'threads', timeout: 180)
