cmake_minimum_required(VERSION 3.24)
project(train LANGUAGES CXX)

find_package(twinmem REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE twinmem::twinmem)
