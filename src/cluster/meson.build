sources += files(
  'address.cpp',
  'cluster_spec.cpp',
  'device_name.cpp',
  'json_form.cpp',
  'launchers.cpp',
  'paste_errors.cpp',
  'place.cpp',
  'quotas.cpp',
  'short_form.cpp',
  'slurm_lists.cpp',
  'spec_text.cpp',
  'status_builder.cpp',
  'timeline.cpp',
  'transport.cpp',
  'variables.cpp',
  'view.cpp',
)
private_deps += dependency('nlohmann_json', include_type: 'system')
