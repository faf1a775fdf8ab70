custom_worker = executable('custom_worker', 'custom_worker.cpp', dependencies: coterie_dep, override_options: test_options)

command_test = executable(
  'command_test',
  files('programs_test.cpp', 'values_test.cpp'),
  include_directories: include_directories('../../src'),
  cpp_args: [
    '-DCOTERIE_PROGRAM="@0@"'.format(coterie_program.full_path()),
    '-DCUSTOM_WORKER="@0@"'.format(custom_worker.full_path()),
  ],
  dependencies: test_deps,
  override_options: test_options,
)
test('command', command_test, depends: [coterie_program, custom_worker], timeout: 180)
