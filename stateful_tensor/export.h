#pragma once

/// Marks a name that libtwinmem.so exports. All others are hidden.
#define TWINMEM_API __attribute__((visibility("default")))
