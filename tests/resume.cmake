# tests/python/checkpoint/test_across_languages.py runs it.
add_executable(resume cpp/programs/resume.cpp)
target_link_libraries(resume PRIVATE twinmem)
target_compile_options(resume PRIVATE -O0)
