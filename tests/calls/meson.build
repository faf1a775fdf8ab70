pool_worker = executable('pool_worker', 'pool_worker.cpp', dependencies: coterie_dep, include_directories: '..', override_options: test_options)
calls_test = executable(
  'calls_test',
  files('device_test.cpp', 'pool_test.cpp', 'store_test.cpp', 'value_test.cpp', 'workers_test.cpp'),
  cpp_args: '-DPOOL_WORKER="@0@"'.format(pool_worker.full_path()),
  dependencies: test_deps,
  override_options: test_options + ['unity=on', 'unity_size=8'],
)
test('calls', calls_test, depends: pool_worker, suite: 'threads', timeout: 300)

if get_option('b_sanitize') == 'none'
  test('calls_refused', find_program('python3'), args: [files('refused_test.py'), meson.project_build_root()], timeout: 120)
endif
