sources += files(
  'attribute.cpp',
  'buffer.cpp',
  'data_dir.cpp',
  'dtype.cpp',
  'npy.cpp',
  'npy_header.cpp',
  'replace_file.cpp',
  'safetensors.cpp',
  'shape.cpp',
  'tensor.cpp',
)
