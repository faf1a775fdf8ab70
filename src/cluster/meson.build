sources += files(
  'address.cpp',
  'cluster_spec.cpp',
  'device_name.cpp',
  'json_form.cpp',
  'launchers.cpp',
  'place.cpp',
  'quotas.cpp',
  'short_form.cpp',
  'slips.cpp',
  'slurm_lists.cpp',
  'spec_text.cpp',
  'survey.cpp',
  'timeline.cpp',
  'transport.cpp',
  'variables.cpp',
  'view.cpp',
)
private_deps += dependency('nlohmann_json', include_type: 'system')
