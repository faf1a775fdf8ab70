server_test = executable('server_test', files('monitoring_test.cpp', 'server_test.cpp'), dependencies: test_deps, override_options: test_options)
test('server', server_test, timeout: 180)
