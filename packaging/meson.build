# What pkg-config and CMake read. Both find the prefix from their own place, so an installed tree may be moved. They are
# templates because Meson's generator would export private flags and link OpenBLAS, which is opened on first use.

install_subdir(
  '../include/coterie',
  install_dir: get_option('includedir'),
  exclude_files: ['base/meson.build', 'base/asio_version.hpp.in'],
)

public_modules = ['fmt'] + (asio.found() and asio.type_name() == 'pkgconfig' ? ['asio'] : [])
private_modules = []
foreach dep : private_deps
  if dep.type_name() == 'pkgconfig' and dep.name() not in ['CLI11', 'nlohmann_json', 'openblas']
    private_modules += dep.name()
  endif
endforeach

# A program must link a static library's own dependencies too.
is_static = get_option('default_library') == 'static'
common = {
  'version': meson.project_version(),
  'requires': ' '.join(public_modules + (is_static ? private_modules : [])),
}

configure_file(
  input: 'coterie.pc.in',
  output: 'coterie.pc',
  configuration: common + {
    'prefix': '${pcfiledir}/..' / up_to_prefix['libdir'],
    'includedir': '${prefix}' / get_option('includedir'),
    'libdir': '${prefix}' / get_option('libdir'),
    'flags': ' '.join(public_args),
    'libs': is_static ? '-ldl' : '',
    'libs_private': is_static ? '' : '-ldl',
    'requires_private': is_static ? '' : ' '.join(private_modules),
  },
  install_dir: get_option('libdir') / 'pkgconfig',
)

foreach name : ['coterieConfig.cmake', 'coterieConfigVersion.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    format: 'cmake@',
    configuration: common + {
      'prefix': '../..' / up_to_prefix['libdir'],
      'includedir': get_option('includedir'),
      'library': is_static ? 'libcoterie.a' : 'libcoterie.so.' + series,
      'kind': is_static ? 'STATIC' : 'SHARED',
      'flags': ';'.join(public_args),
    },
    install_dir: get_option('libdir') / 'cmake' / 'coterie',
  )
endforeach
