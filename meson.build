project(
  'coterie',
  'cpp',
  version: '0.3.0',
  meson_version: '>=1.0.0',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'warning_level=2',
    'default_library=static',
    'unity_size=1000',  # with -Dunity=on, one unit for each target
  ],
)

cpp = meson.get_compiler('cpp')
remedy = 'Use GCC 13 or later, or Clang 17 or later. On Debian 12: apt install clang-19, then set CXX=clang++-19.'
if cpp.get_id() == 'gcc' and cpp.version().version_compare('<13')
  error('GCC @0@ miscompiles coroutines. @1@'.format(cpp.version(), remedy))
elif cpp.get_id() == 'clang' and cpp.version().version_compare('<17')
  error('Clang @0@ is too old. @1@'.format(cpp.version(), remedy))
endif

# GCC takes the files that a unity build includes for headers, where a member of an anonymous type would be a mistake.
if cpp.get_id() == 'gcc' and (get_option('unity') != 'off' or meson.is_subproject())
  add_project_arguments('-Wno-subobject-linkage', language: 'cpp')
endif

# The public headers declare themselves system headers, except to builds that define this.
add_project_arguments('-DCOTERIE_WARN_IN_HEADERS', language: 'cpp')
# See src/base/checked_mutex.hpp.
if get_option('debug') or get_option('optimization') in ['plain', '0'] or get_option('b_sanitize') != 'none'
  add_project_arguments('-DCOTERIE_CHECK_LOCKS', language: 'cpp')
endif

how_to_install = '''To install what the build needs:
  Debian, Ubuntu: sudo apt install pkg-config libasio-dev capnproto libcapnp-dev libfmt-dev libhwy-dev libopenblas-dev nlohmann-json3-dev libcli11-dev libssl-dev libmsgpack-cxx-dev
  conda: conda install -c conda-forge pkg-config asio capnproto fmt libhwy openblas nlohmann_json cli11 openssl msgpack-cxx'''
needed = {'include_type': 'system', 'not_found_message': how_to_install}

# Debian's Asio has no .pc file, and version 1.22 does not detect coroutines on Clang with libstdc++.
asio = dependency('asio', required: false, include_type: 'system')
if not cpp.has_header('asio/version.hpp', dependencies: asio)
  error('Asio is missing. ' + how_to_install)
endif
asio_version = cpp.get_define('ASIO_VERSION', prefix: '#include <asio/version.hpp>', dependencies: asio).to_int()
public_args = []
if asio_version < 102400
  public_args += ['-DASIO_HAS_CO_AWAIT=1', '-DASIO_HAS_STD_COROUTINE=1']
endif

fmt = dependency('fmt', kwargs: needed)
public_deps = [asio, fmt, dependency('threads')]
public_include = include_directories('include')

# Shared libraries of one series can stand in for each other. Before 1.0, each minor version begins a new one.
version_parts = meson.project_version().split('.')
series = version_parts[0] == '0' ? '0.' + version_parts[1] : version_parts[0]

# Installed files refer to each other by relative paths, except to or from a folder outside the prefix.
up_to_prefix = {}
foreach folder : ['bindir', 'libdir']
  steps = []
  foreach step : get_option(folder).split('/')
    steps += '..'
  endforeach
  up_to_prefix += {folder: get_option(folder).startswith('/') ? get_option('prefix') : '/'.join(steps)}
endforeach
program_rpath = ''
if get_option('default_library') != 'static'
  program_rpath = '$ORIGIN' / up_to_prefix['bindir'] / get_option('libdir')
endif

subdir('include/coterie/base')
subdir('schemas')
subdir('src')
subdir('packaging')

meson.override_dependency('coterie', coterie_dep)
meson.override_find_program('coterie', coterie_program)
if get_option('python') != '' or get_option('wheel')
  subdir('src/python')
endif
if meson.is_subproject() or get_option('wheel')
  subdir_done()
endif

# Only <coterie/xtensor.hpp> and the tests need it.
xtensor = dependency('xtensor', required: get_option('tests'), include_type: 'system')

if get_option('tests').allowed()
  subdir('tests')
endif
subdir('docs/examples')
if get_option('tests').allowed()
  subdir('tests/release')  # It runs old examples as docs/examples runs the present ones.
endif
subdir('bench')

# Meson builds a program beside its meson.build, so they are copied to one place.
bin = custom_target(
  input: programs,
  output: 'bin',
  command: [find_program('install'), '-D', '-t', '@OUTPUT@', '@INPUT@'],
  build_by_default: true,
)
alias_target('programs', bin)
