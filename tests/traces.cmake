add_executable(fuzz_readers cpp/fuzz/readers.cpp)
target_compile_definitions(fuzz_readers PRIVATE TWINMEM_TEST_DATA="tests/data")
add_test(NAME fuzz_readers COMMAND fuzz_readers WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_dependencies(unit_tests fuzz_readers)

add_executable(replay_speed ${PROJECT_SOURCE_DIR}/bench/replay_speed.cpp)

foreach(program fuzz_readers replay_speed)
  target_include_directories(${program} PRIVATE cpp)
  target_link_libraries(${program} PRIVATE twinmem_plain)
  target_compile_options(${program} PRIVATE -O0)
endforeach()
