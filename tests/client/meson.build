client_test = executable(
  'client_test',
  files(
    'collectives_test.cpp',
    'context_test.cpp',
    'execution_test.cpp',
    'groups_test.cpp',
    'kernels_test.cpp',
    'unfinished_test.cpp',
    'update_test.cpp',
  ),
  dependencies: test_deps,
  override_options: optimised_test_options,
)
test('client', client_test, timeout: 300)

# It holds two copies of 4 GiB, and passes over them too slowly without optimisation or with a sanitizer.
if get_option('buildtype') == 'release' and get_option('b_sanitize') == 'none'
  test('client_huge', client_test, args: '[huge]', is_parallel: false, timeout: 300)
endif

threads_test = executable('threads_test', 'threads_test.cpp', dependencies: test_deps, override_options: optimised_test_options)
test('threads', threads_test, suite: 'threads', timeout: 300)

state_test = executable(
  'state_test',
  files('quotas_test.cpp', 'state_test.cpp', 'step_function_test.cpp', 'tracing_test.cpp'),
  dependencies: [test_deps, dependency('nlohmann_json', include_type: 'system')],
  override_options: optimised_test_options,
)
test('state', state_test, suite: 'threads', timeout: 300)

test_worker = executable('test_worker', 'test_worker.cpp', dependencies: coterie_dep, include_directories: '..', override_options: optimised_test_options)
failure_test = executable(
  'failure_test',
  'failure_test.cpp',
  cpp_args: '-DTEST_WORKER="@0@"'.format(test_worker.full_path()),
  dependencies: test_deps,
  override_options: optimised_test_options,
)
test('failure', failure_test, depends: test_worker, timeout: 300)

embedding_test = executable(
  'embedding_test',
  files('embedding_test.cpp', 'own_device_test.cpp'),
  dependencies: test_deps,
  override_options: optimised_test_options,
)
test('embedding', embedding_test, suite: 'threads', timeout: 300)
