# bench/half_link.py compiles this by itself. The target gives clang-tidy its flags.
add_library(half_link MODULE EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/half_link.cpp)
