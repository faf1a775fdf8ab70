project('two_workers', 'cpp', default_options: ['cpp_std=c++20'])

executable('two_workers', 'two_workers.cpp', dependencies: dependency('coterie'))
