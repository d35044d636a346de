add_executable(manager_speed EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/manager_speed.cpp)
target_link_libraries(manager_speed PRIVATE twinmem_plain twinmem_torch)
