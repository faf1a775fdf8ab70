launch_peer = executable('launch_peer', 'peer.cpp', dependencies: coterie_dep, override_options: test_options)

# A script that lacks its program or privilege exits with 77, which counts as skipped.
foreach name : ['launch', 'environment', 'mpirun', 'mpich', 'slurm', 'hosts']
  test(name, find_program(name + '_test.sh'), args: [coterie_program, launch_peer], suite: 'launch', timeout: 300)
endforeach

test(
  'launch_collectives',
  find_program('collectives_test.sh'),
  args: [
    coterie_program,
    executable('launch_collectives', 'collectives.cpp', dependencies: coterie_dep, override_options: test_options),
  ],
  suite: 'launch',
  timeout: 300,
)

launch_life = executable('launch_life', 'life.cpp', dependencies: coterie_dep, override_options: test_options)
foreach name : ['life', 'dead_host']
  test(
    name,
    find_program(name + '_test.sh'),
    args: [coterie_program, launch_life],
    env: get_option('b_sanitize') != 'none' ? {'LAUNCH_TEST_SANITIZED': '1'} : {},
    suite: 'launch',
    timeout: 400,
    priority: 1,
  )
endforeach
