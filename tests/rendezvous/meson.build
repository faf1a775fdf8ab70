rendezvous_test = executable('rendezvous_test', 'rendezvous_test.cpp', dependencies: test_deps, override_options: test_options)
test('rendezvous', rendezvous_test, timeout: 300)

containers_test = executable(
  'containers_test',
  'mailbox_test.cpp',
  'step_set_test.cpp',
  dependencies: test_deps,
  override_options: test_options,
)
test('containers', containers_test, timeout: 300)
