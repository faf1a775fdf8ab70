frames_test = executable('frames_test', 'frames_test.cpp', dependencies: test_deps, override_options: test_options)
test('frames', frames_test, timeout: 180)
