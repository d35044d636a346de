#pragma once

// Everything that is public in C++. Users include this file as <twinmem/twinmem.h>.
#include <twinmem/placement/conformance.h>
#include <twinmem/placement/policies.h>
#include <twinmem/placement/replay.h>
#include <twinmem/runtime/adam.h>
#include <twinmem/runtime/parameter_tracer.h>
#include <twinmem/runtime/runtime.h>
#include <twinmem/runtime/sharded_param.h>
#include <twinmem/runtime/sharded_runtime.h>
#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/moves.h>
#include <twinmem/tracer/monitor.h>
#include <twinmem/tracer/trace_builder.h>
#include <twinmem/tracer/trace_file.h>
