simulation_test = executable(
  'simulation_test',
  files(
    'cluster.cpp',
    'dataflow.cpp',
    'director.cpp',
    'faults.cpp',
    'functions.cpp',
    'membership.cpp',
    'messages.cpp',
    'plan.cpp',
    'runs.cpp',
    'simulation_test.cpp',
    'state.cpp',
    'wires.cpp',
    'workload.cpp',
    'world.cpp',
  ),
  dependencies: test_deps,
  # As one unit, so that Asio's headers are compiled once.
  override_options: test_options + ['unity=on', 'unity_size=32'],
)
test('simulation_seeds', simulation_test, args: '[seeds]', timeout: 240)
test('simulation', simulation_test, args: '~[seeds]', timeout: 240)
