find_package(Catch2 REQUIRED)

add_library(test_main OBJECT cpp/main.cpp)
target_include_directories(test_main PUBLIC cpp)
target_link_libraries(test_main PUBLIC Catch2::Catch2)
target_compile_options(test_main PRIVATE -O0)

# The tests link the objects, not the shared library, so that they can reach what it hides. They
# run in the project's top folder.
function(twinmem_test folder)
  file(GLOB sources CONFIGURE_DEPENDS cpp/${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE test_main ${ARGN})
  target_compile_definitions(${folder}_tests PRIVATE TWINMEM_TEST_DATA="tests/data")
  target_compile_options(${folder}_tests PRIVATE -O0)
  add_test(NAME ${folder} COMMAND ${folder}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${folder} PROPERTIES TIMEOUT 900 ENVIRONMENT TWINMEM_LOG=off)
endfunction()
twinmem_test(plain twinmem_plain)
twinmem_test(core twinmem_plain twinmem_torch)
twinmem_precompile(plain_tests ${TWINMEM_PLAIN_HEADERS} cpp/testing.h)
twinmem_precompile(core_tests ${TWINMEM_TORCH_HEADERS} <ATen/ops/full.h> cpp/testing.h)
add_custom_target(unit_tests DEPENDS plain_tests core_tests)

# Examples, benchmarks and fuzzers, each set in a file of its own.
file(GLOB programs CONFIGURE_DEPENDS *.cmake)
foreach(file ${programs})
  include(${file})
endforeach()
