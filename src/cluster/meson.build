sources += files(
  'address.cpp',
  'cluster_spec.cpp',
  'device_name.cpp',
  'json_form.cpp',
  'short_form.cpp',
  'spec_text.cpp',
  'transport.cpp',
  'view.cpp',
)
private_deps += dependency('nlohmann_json', include_type: 'system')
