/* The C interface of the stateful tensor manager. Link with -ltwinmem.
 *
 * Any thread may call any function, but none may use a manager that another is destroying. A call
 * that fails changes nothing, and leaves its results as they were. */
#ifndef TWINMEM_C_MANAGER_H
#define TWINMEM_C_MANAGER_H

#include <twinmem/placement/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Any change to a layout below raises it. */
#define TWINMEM_C_VERSION 1
#define TWINMEM_C_API __attribute__((visibility("default")))

typedef enum twinmem_status {
  TWINMEM_OK,
  TWINMEM_INVALID_ARGUMENT,
  TWINMEM_STATE_ERROR,       /* The state of the tensor or the manager does not allow the call. */
  TWINMEM_OUT_OF_MEMORY,     /* What is needed at once does not fit within a device limit. */
  TWINMEM_HOST_MEMORY_ERROR, /* The host limit or the RAM is too small. */
  TWINMEM_POLICY_ERROR,
  TWINMEM_DEVICE_ERROR,
  TWINMEM_OTHER_ERROR,
} twinmem_status;

/* FREE has no payload. Only a tensor in one of the three HOLD states can be evicted. */
enum twinmem_state {
  TWINMEM_FREE,
  TWINMEM_HOLD,
  TWINMEM_HOLD_AFTER_FWD,
  TWINMEM_HOLD_AFTER_BWD,
  TWINMEM_COMPUTE,
};

typedef struct twinmem_manager twinmem_manager;

/* A NULL field takes its default. Sizes are texts such as "22GiB", "80%" or "1048576". */
typedef struct twinmem_options {
  uint32_t version;             /* TWINMEM_C_VERSION. It stays the first field in every version. */
  const char* device;           /* "cuda", "cuda:1", "emulated" or "auto". */
  const char* capacity;         /* The whole memory of an emulated device. */
  const char* memory_limit;     /* The cap on all that PyTorch's allocator holds. */
  const char* model_data_limit; /* The cap on registered tensors on the device. */
  const char* host_limit;       /* The cap on pinned host memory. */
  const char* policy;           /* A name, or the path of a plug-in. */
  const twinmem_policy* plugin; /* A policy of this program. `policy` is then its options. */
} twinmem_options;

typedef struct twinmem_tensor_info {
  int64_t bytes;
  int32_t state; /* A twinmem_state. */
  bool on_device;
} twinmem_tensor_info;

typedef struct twinmem_statistics {
  int64_t iteration; /* From 0. In the totals, the number of finished iterations. */
  int64_t h2d_bytes;
  int64_t d2h_bytes;
  int64_t move_volume;
  int64_t h2d_bytes_by_kind[4]; /* Indexed by twinmem_kind. */
  int64_t d2h_bytes_by_kind[4];
  int64_t evictions;
  int64_t peak_model_bytes;
  int64_t peak_device_bytes;
  int64_t peak_host_bytes;
  double stall_seconds;
  bool steady; /* It kept to the trace of an earlier iteration. */
} twinmem_statistics;

/* The message of this thread's latest failure, good until its next one. Empty before the first. */
TWINMEM_C_API const char* twinmem_last_error(void);

TWINMEM_C_API twinmem_status twinmem_create(const twinmem_options* options,
                                            twinmem_manager** manager);
/* Frees the manager and all its tensors. NULL does nothing. */
TWINMEM_C_API void twinmem_destroy(twinmem_manager* manager);

/* Adds a tensor, in HOLD on the host, with a copy of `data`, or zeros if that is NULL. With no
 * bytes it is FREE. `name` may be NULL, and `kind` is a twinmem_kind. */
TWINMEM_C_API twinmem_status twinmem_register(twinmem_manager* manager, const char* name,
                                              int32_t kind, const void* data, int64_t bytes,
                                              int32_t* id);
TWINMEM_C_API twinmem_status twinmem_unregister(twinmem_manager* manager, int32_t id);
/* Gives a tensor a new payload, made as by twinmem_register. FREE becomes HOLD. */
TWINMEM_C_API twinmem_status twinmem_reset_payload(twinmem_manager* manager, int32_t id,
                                                   const void* data, int64_t bytes);

/* `state` is a twinmem_state. Going to FREE drops the payload. Going to COMPUTE is a use, and
 * counts as a write unless `read_only` promises that the values stay as they are. */
TWINMEM_C_API twinmem_status twinmem_transition(twinmem_manager* manager, int32_t id, int32_t state,
                                                bool read_only);
/* Evicts held tensors as the policy says, and brings every COMPUTE tensor to the device. */
TWINMEM_C_API twinmem_status twinmem_adjust(twinmem_manager* manager);
/* The device address of a COMPUTE tensor after twinmem_adjust, good until it leaves COMPUTE. On a
 * GPU, use it on PyTorch's current stream: the default stream, unless the program has set one. */
TWINMEM_C_API twinmem_status twinmem_data(twinmem_manager* manager, int32_t id, void** data);
TWINMEM_C_API twinmem_status twinmem_end_iteration(twinmem_manager* manager);

/* These copy a whole tensor to or from host memory, wherever it is, and wait for the copy. */
TWINMEM_C_API twinmem_status twinmem_read(twinmem_manager* manager, int32_t id, void* data,
                                          int64_t bytes);
TWINMEM_C_API twinmem_status twinmem_write(twinmem_manager* manager, int32_t id, const void* data,
                                           int64_t bytes);
TWINMEM_C_API twinmem_status twinmem_info(twinmem_manager* manager, int32_t id,
                                          twinmem_tensor_info* info);

/* Bytes moved in both directions so far in this iteration. */
TWINMEM_C_API twinmem_status twinmem_move_volume(twinmem_manager* manager, int64_t* bytes);
/* These two wait until the device has got far enough for stall_seconds to be known. */
TWINMEM_C_API twinmem_status twinmem_last_iteration(twinmem_manager* manager,
                                                    twinmem_statistics* statistics);
TWINMEM_C_API twinmem_status twinmem_totals(twinmem_manager* manager,
                                            twinmem_statistics* statistics);

#ifdef __cplusplus
}
#endif

#endif
