if not get_option('tests').allowed()
  subdir_done()
endif

# One program and one translation unit, since most of the time to compile each would go into the same headers.
embedding = executable(
  'embedding',
  'asio_server.cpp',
  'frame_loop.cpp',
  'host_scheduler.cpp',
  'interop.cpp',
  'main.cpp',
  'own_device.cpp',
  include_directories: '..',
  dependencies: [coterie_dep, fmt],
  override_options: test_options + ['unity=on', 'unity_size=100'],
)
foreach name : ['host_scheduler', 'frame_loop', 'asio_server', 'own_device', 'interop']
  test('embedding_' + name, embedding, args: name, suite: 'threads', timeout: 120)
endforeach

# By pkg-config alone: a search for mpicc would give a conda toolchain the system's library.
open_mpi = dependency('ompi-c', method: 'pkg-config', required: false, include_type: 'system')
mpiexec = find_program('mpiexec.openmpi', 'mpiexec', required: false)
has_mpi = open_mpi.found() and mpiexec.found()
if not has_mpi
  test('embedding_mpi_solver', find_program('sh'), args: ['-c', 'echo Open MPI is missing; exit 77'], suite: 'threads')
  subdir_done()
endif

open_mpi = declare_dependency(dependencies: open_mpi, compile_args: '-DOMPI_SKIP_MPICXX')
stencil_with_mpi = executable(
  'stencil_with_mpi',
  '../stencil.cpp',
  cpp_args: '-DWITH_MPI',
  dependencies: [coterie_dep, open_mpi],
  override_options: test_options,
)

mpi_solver = executable(
  'mpi_solver',
  'mpi_solver.cpp',
  dependencies: [example_support, open_mpi],
  override_options: test_options,
)

# Two ranks on this host's loopback, as any user and on any number of cores.
mpi_environment = environment({
  'OMPI_ALLOW_RUN_AS_ROOT': '1',
  'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
  'OMPI_MCA_btl': 'self,vader',
  'OMPI_MCA_btl_vader_single_copy_mechanism': 'none',
  'OMPI_MCA_hwloc_base_binding_policy': 'none',
  'OMPI_MCA_mpi_yield_when_idle': '1',
  'OMPI_MCA_oob_tcp_if_include': 'lo',
  'OMPI_MCA_plm': 'isolated',
  'OMPI_MCA_pml': 'ob1',
  'OMPI_MCA_rmaps_base_oversubscribe': '1',
})
# Open MPI leaks from plug-ins that it has unloaded, which no suppression can name.
mpi_environment.append('LSAN_OPTIONS', 'detect_leaks=0', separator: ':')
mpi_environment.append('TSAN_OPTIONS', 'suppressions=' + meson.current_source_dir() / 'open_mpi.supp', separator: ':')
test(
  'embedding_mpi_solver',
  mpi_solver,
  args: ['analyse', mpiexec.full_path()],
  env: mpi_environment,
  suite: 'threads',
  timeout: 300,
)
