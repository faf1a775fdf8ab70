session_test = executable(
  'session_test',
  files(
    '../collective/exchange_test.cpp',
    '../collective/plan_test.cpp',
    'channels_test.cpp',
    'events_test.cpp',
    'group_test.cpp',
    'into_test.cpp',
    'lease_test.cpp',
    'lists_test.cpp',
    'regroup_test.cpp',
    'results_test.cpp',
    'session_test.cpp',
    'split_test.cpp',
    'stop_test.cpp',
    'waits_test.cpp',
  ),
  dependencies: test_deps,
  override_options: optimised_test_options,
)
test('session', session_test, args: '~[threads]~[.]', timeout: 600)
test('session_threads', session_test, args: '[threads]', suite: 'threads', timeout: 300)
