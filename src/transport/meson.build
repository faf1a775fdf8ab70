sources += files(
  'credential_files.cpp',
  'resolve.cpp',
  'shared_memory.cpp',
  'tcp.cpp',
  'tls_credentials.cpp',
  'tls_engine.cpp',
  'tls_stream.cpp',
  'transport.cpp',
)
openssl = [
  dependency('libssl', version: '>=3.0', kwargs: needed),
  dependency('libcrypto', version: '>=3.0', kwargs: needed),
]
private_deps += openssl
