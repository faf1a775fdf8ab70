custom_worker = executable(
  'custom_worker',
  files('custom_worker.cpp', 'stuck_jobs.cpp'),
  dependencies: coterie_dep,
  override_options: test_options,
)

command_test = executable(
  'command_test',
  files('file_ops_test.cpp', 'programs_test.cpp', 'reports_test.cpp', 'values_test.cpp'),
  cpp_args: [
    '-DCOTERIE_PROGRAM="@0@"'.format(coterie_program.full_path()),
    '-DCUSTOM_WORKER="@0@"'.format(custom_worker.full_path()),
  ],
  dependencies: test_deps,
  override_options: test_options,
)
test('command', command_test, depends: [coterie_program, custom_worker], timeout: 180)

foreach name : ['metrics', 'status', 'worker']
  test(
    name,
    find_program('python3'),
    args: ['-B', files(name + '_test.py'), coterie_program, custom_worker],
    env: {'HAS_PROMETHEUS_CPP': prometheus.found().to_string()},
    suite: 'operations',
    timeout: 300,
  )
endforeach

# The system's own Python comes first: it is the one that a distribution's NumPy is installed for.
foreach name : ['/usr/bin/python3', 'python3']
  numpy_python = find_program(name, required: false)
  if numpy_python.found() and run_command(numpy_python, '-c', 'import numpy', check: false).returncode() == 0
    test('numpy', numpy_python, args: [files('numpy_test.py'), coterie_program], timeout: 180)
    break
  endif
endforeach
