cpp_peer = executable('cpp_peer', 'cpp_peer.cpp', dependencies: coterie_dep, override_options: test_options)
python_tests = {
  'env': {'PYTHONPATH': python_package.full_path(), 'PYTHONDONTWRITEBYTECODE': '1', 'CPP_PEER': cpp_peer.full_path()},
  'depends': [python_package, cpp_peer],
  'suite': 'python',
  'timeout': 600,
}
foreach name : ['arrays', 'client', 'peers', 'waits', 'life', 'torch_calls', 'torch_models']
  test('python_' + name, python, args: ['-m', 'pytest', '-q', '-p', 'no:cacheprovider', files(name + '_test.py')], kwargs: python_tests)
endforeach
