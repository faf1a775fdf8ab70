project(
  'coterie',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'default_library=static'],
)

cpp = meson.get_compiler('cpp')
remedy = 'Use GCC 13 or later, or Clang 17 or later. On Debian 12: apt install clang-19, then set CXX=clang++-19.'
if cpp.get_id() == 'gcc' and cpp.version().version_compare('<13')
  error('GCC @0@ miscompiles coroutines. @1@'.format(cpp.version(), remedy))
elif cpp.get_id() == 'clang' and cpp.version().version_compare('<17')
  error('Clang @0@ is too old. @1@'.format(cpp.version(), remedy))
endif

# Debian's Asio has no .pc file, and version 1.22 does not detect coroutines on Clang with libstdc++.
asio = dependency('asio', required: false, include_type: 'system')
cpp.has_header('asio/version.hpp', dependencies: asio, required: true)
asio_version = cpp.get_define('ASIO_VERSION', prefix: '#include <asio/version.hpp>', dependencies: asio).to_int()
public_args = []
if asio_version < 102400
  public_args += ['-DASIO_HAS_CO_AWAIT=1', '-DASIO_HAS_STD_COROUTINE=1']
endif

fmt = dependency('fmt', include_type: 'system')
public_deps = [asio, fmt, dependency('threads')]
public_include = include_directories('include')

# Only <coterie/xtensor.hpp> and the tests need it.
xtensor = dependency('xtensor', required: get_option('tests'), include_type: 'system')

subdir('include/coterie/base')
subdir('schemas')
subdir('src')

if get_option('tests').allowed()
  subdir('tests')
endif
subdir('docs/examples')
subdir('bench')

# Meson builds a program beside its meson.build, so they are copied to one place.
bin = custom_target(
  input: programs,
  output: 'bin',
  command: [find_program('install'), '-D', '-t', '@OUTPUT@', '@INPUT@'],
  build_by_default: true,
)
alias_target('programs', bin)

install_subdir(
  'include/coterie',
  install_dir: get_option('includedir'),
  exclude_files: ['base/meson.build', 'base/asio_version.hpp.in'],
)

# Spelt out, because Meson would export the library's private flags and link OpenBLAS, which is opened on first use.
import('pkgconfig').generate(
  name: 'coterie',
  description: 'A C++20 coroutine runtime for distributed tensor operations',
  libraries: ['-L${libdir}', '-lcoterie', '-ldl', public_deps],
  requires: ['capnp-rpc', 'fmt', 'libcrypto', 'libhwy'],
  extra_cflags: public_args,
)
