# Each folder adds its own files and the dependencies that only they see.
sources = []
private_deps = [fmt]
subdir('base')
subdir('tensor')
subdir('cluster')
subdir('net')
subdir('step')
subdir('collective')
subdir('kernel')
subdir('exec')
subdir('session')
subdir('server')
subdir('client')
subdir('command')

libcoterie = library(
  'coterie',
  sources,
  include_directories: [public_include, include_directories('.')],
  cpp_args: public_args + ['-DCOTERIE_VERSION="@0@"'.format(meson.project_version())],
  dependencies: public_deps + private_deps,
  install: true,
)

coterie_dep = declare_dependency(
  link_with: libcoterie,
  include_directories: public_include,
  compile_args: public_args,
  dependencies: public_deps,
)

coterie_program = executable(
  'coterie',
  'command/main.cpp',
  dependencies: coterie_dep,
  build_rpath: meson.current_build_dir(),  # for its copy in bin/, if the library is a shared one
  install: true,
)
programs = [coterie_program]
