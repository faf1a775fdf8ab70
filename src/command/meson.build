sources += files(
  'cluster.cpp',
  'command_line.cpp',
  'descendants.cpp',
  'exporter.cpp',
  'inspect.cpp',
  'launch.cpp',
  'output_forwarder.cpp',
  'run.cpp',
  'status.cpp',
  'status_json.cpp',
  'status_text.cpp',
  'supervisor.cpp',
  'terminal.cpp',
  'values.cpp',
  'wait_graph.cpp',
  'worker.cpp',
  'worker_log.cpp',
)
private_deps += dependency('CLI11', kwargs: needed)

# By pkg-config alone, since that is how an installed Coterie names what it needs.
prometheus = dependency('prometheus-cpp-pull', method: 'pkg-config', required: get_option('prometheus'), include_type: 'system')
if prometheus.found()
  private_deps += prometheus
endif
configure_file(output: 'features.hpp', configuration: {'COTERIE_HAS_PROMETHEUS': prometheus.found().to_int()})
