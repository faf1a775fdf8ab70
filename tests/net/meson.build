hindered_worker = executable('hindered_worker', 'hindered_worker.cpp', dependencies: coterie_dep, override_options: test_options)

net_test = executable(
  'net_test',
  files(
    'conformance_test.cpp',
    'frames_test.cpp',
    'ring_test.cpp',
    'shared_memory_test.cpp',
    'tls_stream_test.cpp',
    'tls_test.cpp',
  ),
  include_directories: include_directories('../../bench'),
  cpp_args: '-DHINDERED_WORKER="@0@"'.format(hindered_worker.full_path()),
  dependencies: [test_deps, openssl],
  override_options: test_options,
)
test('net', net_test, args: '~[threads]', depends: hindered_worker, timeout: 300)
test('net_threads', net_test, args: '[threads]', suite: 'threads', timeout: 300)
test('tls', find_program('tls_test.sh'), args: coterie_program, timeout: 300)
