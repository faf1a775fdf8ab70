# Each folder adds its own files and the dependencies that only they see.
sources = []
private_deps = [fmt]
subdir('base')
subdir('tensor')
subdir('cluster')
subdir('kernel')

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
