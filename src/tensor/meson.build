sources += files(
  'attribute.cpp',
  'data_dir.cpp',
  'device_tensor.cpp',
  'dtype.cpp',
  'npy.cpp',
  'npy_header.cpp',
  'replace_file.cpp',
  'safetensors.cpp',
  'shape.cpp',
  'tensor.cpp',
  'tensor_text.cpp',
)
