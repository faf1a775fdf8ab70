base_test = executable('base_test', 'async_test.cpp', dependencies: test_deps, override_options: test_options)
test('base', base_test, suite: 'threads', timeout: 180)
