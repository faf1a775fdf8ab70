# It is built only by `./dev fuzz`, whose flags instrument the library. The layers above sessions parse nothing that is
# not parsed below, so they are left out.
fuzzed_objects = []
place = 0
foreach folder, _ : folders
  if folder not in ['server', 'client', 'remote', 'command']
    fuzzed_objects += objects[place]
  endif
  place += 1
endforeach

fuzzer = executable(
  'fuzzer',
  files('files.cpp', 'fuzzer.cpp', 'graphs.cpp', 'links.cpp', 'texts.cpp', 'values.cpp'),
  objects: fuzzed_objects + [libcoterie.extract_objects(lone_sources)],
  include_directories: [public_include, include_directories('..', '../../src')],
  cpp_args: public_args,
  link_args: '-fsanitize=fuzzer',
  dependencies: public_deps + private_deps,
  build_by_default: false,
)
alias_target('fuzzer', fuzzer)
