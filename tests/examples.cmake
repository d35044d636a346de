# To run the example from the build tree. The test builds it as a user would, in a project of its own.
add_executable(libtorch_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/docs/examples/libtorch/train.cpp)
target_link_libraries(libtorch_example PRIVATE twinmem)
target_compile_options(libtorch_example PRIVATE -O0)

add_test(NAME installed_example
         COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/installed_example.sh ${PROJECT_BINARY_DIR}
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(installed_example PROPERTIES TIMEOUT 900 COST 1000)
