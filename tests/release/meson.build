# What release 0.2.0 promised: its include paths, its files and the API that its examples use. Nothing in 0.2.0/ changes.
fs = import('fs')
released = meson.current_source_dir() / '0.2.0'

test('release_unchanged', find_program('sha256sum'), args: ['--check', '--quiet', 'SHA256SUMS'], workdir: released, suite: 'release')

release_headers = executable('release_headers', 'headers_test.cpp', dependencies: [coterie_dep, xtensor], override_options: test_options)
test('release_headers', release_headers, suite: 'release')

release_files = executable(
  'release_files',
  'files_test.cpp',
  cpp_args: '-DRELEASED_FILES="@0@"'.format(released / 'files'),
  dependencies: test_deps,
  override_options: test_options,
)
test('release_files', release_files, suite: 'release', timeout: 120)

# The examples check the API, which a sanitizer does not change.
if get_option('b_sanitize') != 'none'
  subdir_done()
endif

support_files = ['support/check.hpp', 'support/process.cpp', 'support/process.hpp', 'support/workers.cpp', 'support/workers.hpp']
data_files = []
foreach name : ['data.cpp', 'data.hpp', 'idx.cpp', 'idx.hpp', 'options.hpp']
  data_files += 'nearest_neighbour' / name
endforeach
embedding_examples = ['asio_server', 'frame_loop', 'host_scheduler', 'interop', 'own_device']
embedding_files = ['embedding/examples.hpp', 'embedding/host.hpp', 'embedding/main.cpp', 'support/check.hpp']
foreach name : embedding_examples
  embedding_files += 'embedding' / name + '.cpp'
endforeach
demo_files = ['nearest_neighbour.cpp', 'nearest_neighbour/options.cpp', 'nearest_neighbour/progress.hpp']

# Every file that each program is made of.
released_examples = {
  'embedding': embedding_files,
  'nearest_neighbour': demo_files + data_files + support_files,
  'peers': ['peers.cpp'],
  'search_service': ['search_service.cpp'] + support_files,
  'simulators': ['simulators.cpp'] + support_files,
  'tour': ['tour.cpp'],
  'training': ['training.cpp'] + data_files,
  'two_workers': ['packaging/two_workers.cpp'],
}
if is_variable('mpi_solver')
  released_examples += {'mpi_solver': ['embedding/mpi_solver.cpp'] + support_files}
endif

foreach name, paths : released_examples
  # A program that docs/examples still has is built and run there. Unlike fs.hash, fs.read makes an edit reconfigure.
  differs = false
  example_sources = []
  foreach path : paths
    frozen = released / 'examples' / path
    current = meson.project_source_root() / 'docs/examples' / path
    differs = differs or not fs.is_file(current) or fs.read(current) != fs.read(frozen)
    example_sources += '0.2.0/examples' / path
  endforeach
  if not differs
    continue
  endif

  label = 'release_' + name
  example = executable(
    label,
    example_sources,
    include_directories: '0.2.0/examples',
    cpp_args: [coterie_path, '-DOMPI_SKIP_MPICXX'],
    dependencies: [coterie_dep, zlib, name == 'mpi_solver' ? open_mpi : []],
    override_options: test_options,
  )
  how = {'suite': 'release', 'timeout': 300}
  if name == 'embedding'
    foreach part : embedding_examples
      test(label + '_' + part, example, args: part, kwargs: how)
    endforeach
  elif name == 'mpi_solver'
    test(label, example, args: ['analyse', mpiexec.full_path()], env: mpi_environment, kwargs: how)
  elif name == 'training'
    test(label, training_test, args: [coterie_program, example, 'small'], kwargs: how)
  elif name == 'nearest_neighbour'
    demo_test = executable(
      label + '_test',
      '0.2.0/examples/nearest_neighbour_test.cpp',
      '0.2.0/examples/support/process.cpp',
      '0.2.0/examples/support/workers.cpp',
      cpp_args: [coterie_path, '-DDEMO_PROGRAM="@0@"'.format(example.full_path())],
      dependencies: test_deps,
      override_options: test_options,
    )
    test(label, demo_test, depends: [example, coterie_program], kwargs: how)
  else
    test(label, example, kwargs: how)
  endif
endforeach
