simulation_test = executable(
  'simulation_test',
  files(
    'calls.cpp',
    'cluster.cpp',
    'collectives.cpp',
    'dataflow.cpp',
    'director.cpp',
    'drills.cpp',
    'faults.cpp',
    'functions.cpp',
    'membership.cpp',
    'messages.cpp',
    'peer_program.cpp',
    'plan.cpp',
    'runs.cpp',
    'scale.cpp',
    'simulation_test.cpp',
    'state.cpp',
    'troupe.cpp',
    'troupe_faults.cpp',
    'wires.cpp',
    'workload.cpp',
    'world.cpp',
  ),
  dependencies: test_deps,
  # As one unit, so that Asio's headers are compiled once.
  override_options: optimised_test_options + ['unity=on', 'unity_size=32'],
)

# In parts, so that they run side by side.
foreach seeds : ['1-50', '51-100', '101-150', '151-200']
  test('simulation_seeds_' + seeds, simulation_test, args: '[seeds]', env: {'COTERIE_SEEDS': seeds}, timeout: 240)
endforeach
# In the last two, a task that was cut off must find the group through one that its own view leaves out.
foreach seeds : ['1-50', '51-100', '13188', '21631']
  test('simulation_peers_' + seeds, simulation_test, args: '[peers]', env: {'COTERIE_SEEDS': seeds}, timeout: 240)
endforeach
test('simulation_farm', simulation_test, args: '[farm]', env: {'COTERIE_SEEDS': '201-260'}, timeout: 240)
test('simulation', simulation_test, args: '~[seeds]~[peers]~[farm]~[.]', timeout: 240)
