# The example plug-in links nothing and sees no PyTorch header.
add_library(look_ahead MODULE ${PROJECT_SOURCE_DIR}/docs/examples/look_ahead.c)
target_include_directories(look_ahead PRIVATE ${TWINMEM_INCLUDE})
target_compile_options(look_ahead PRIVATE -Wpedantic)
set_target_properties(look_ahead PROPERTIES PREFIX "" C_STANDARD 99 C_EXTENSIONS OFF)
add_dependencies(plain_tests look_ahead)

add_executable(largest_first ${PROJECT_SOURCE_DIR}/docs/examples/largest_first.cpp)
target_link_libraries(largest_first PRIVATE twinmem)
add_test(NAME largest_first COMMAND largest_first)

add_executable(c_manager_test c/manager_test.c)
target_include_directories(c_manager_test PRIVATE ${TWINMEM_INCLUDE})
target_link_libraries(c_manager_test PRIVATE twinmem)
target_compile_options(c_manager_test PRIVATE -Wpedantic)
set_target_properties(c_manager_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_dependencies(c_manager_test look_ahead)
add_test(NAME c_manager COMMAND c_manager_test $<TARGET_FILE:look_ahead>)

add_executable(c_loop ${PROJECT_SOURCE_DIR}/docs/examples/loop.c)
target_link_libraries(c_loop PRIVATE twinmem)
add_test(NAME c_loop COMMAND c_loop)
set_tests_properties(c_loop PROPERTIES PASS_REGULAR_EXPRESSION "tensor 0 holds 3\n")
