# tests/python/sharding/test_own_shards.py runs it.
add_executable(own_shards ${PROJECT_SOURCE_DIR}/docs/examples/own_shards.cpp)
target_link_libraries(own_shards PRIVATE twinmem)
target_compile_options(own_shards PRIVATE -O0)
