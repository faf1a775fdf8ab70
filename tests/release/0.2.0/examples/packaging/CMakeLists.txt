cmake_minimum_required(VERSION 3.16)
project(two_workers CXX)

find_package(coterie 0.1 REQUIRED)
add_executable(two_workers two_workers.cpp)
target_link_libraries(two_workers PRIVATE coterie::coterie)
