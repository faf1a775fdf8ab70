# RapidCheck has no .pc file on Debian or conda-forge.
rapidcheck = cpp.find_library('rapidcheck', has_headers: ['rapidcheck.h'])

kernel_test = executable(
  'kernel_test',
  files('combine_test.cpp', 'elementwise_test.cpp', 'harness.cpp', 'model_ops_test.cpp', 'reduction_test.cpp', 'rules_test.cpp', 'scale_test.cpp'),
  cpp_args: '-DCOTERIE_OPS_REFERENCE="@0@"'.format(meson.project_source_root() / 'docs' / 'ops.md'),
  dependencies: test_deps + [highway, rapidcheck, xtensor, dependency('dl')],
  override_options: test_options,
)
test('kernel', kernel_test, timeout: 180)

# It passes over 2 GiB several times, which takes too long without optimisation or with a sanitizer.
if get_option('buildtype') == 'release' and get_option('b_sanitize') == 'none'
  test('kernel_huge', kernel_test, args: '[huge]', timeout: 120)
endif
