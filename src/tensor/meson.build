sources += files(
  'attribute.cpp',
  'buffer.cpp',
  'data_dir.cpp',
  'device_memory.cpp',
  'dtype.cpp',
  'npy.cpp',
  'npy_header.cpp',
  'replace_file.cpp',
  'safetensors.cpp',
  'shape.cpp',
  'tensor.cpp',
  'tensor_text.cpp',
)
