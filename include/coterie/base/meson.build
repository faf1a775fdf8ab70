configure_file(
  input: 'asio_version.hpp.in',
  output: 'asio_version.hpp',
  configuration: {
    'number': asio_version,
    'release': '@0@.@1@.@2@'.format(asio_version / 100000, asio_version / 100 % 1000, asio_version % 100),
  },
  install_dir: get_option('includedir') / 'coterie' / 'base',
)
