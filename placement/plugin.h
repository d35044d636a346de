/* The C interface of a placement plug-in. It needs no other header of twinmem and no library.
 *
 * A plug-in is a shared object that defines twinmem_plugin(). Any change to a layout below raises
 * TWINMEM_PLUGIN_VERSION, and a plug-in of a version that twinmem does not know is refused. */
#ifndef TWINMEM_PLACEMENT_PLUGIN_H
#define TWINMEM_PLACEMENT_PLUGIN_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TWINMEM_PLUGIN_VERSION 1
/* The next_use of a tensor for which no use is known. */
#define TWINMEM_NEVER INT64_MAX
#define TWINMEM_NO_ID (-1)

enum twinmem_kind {
  TWINMEM_WEIGHT,
  TWINMEM_GRADIENT,
  TWINMEM_OPTIMIZER_STATE,
  TWINMEM_OTHER,
  /* Only a plug-in that defines twinmem_plugin_places_activations() sees this kind. */
  TWINMEM_ACTIVATION,
};

/* Orders in which candidates can be walked, at O(log n) each. Ties go by id. */
enum twinmem_order {
  TWINMEM_REGISTRATION,
  TWINMEM_LEAST_RECENTLY_USED,
  TWINMEM_FURTHEST_NEXT_USE,
  /* As the last, but all tensors with no use left in this iteration tie for first. */
  TWINMEM_FURTHEST_IN_ITERATION,
};

enum twinmem_access {
  TWINMEM_READ,
  TWINMEM_WRITE,
  /* The tensor comes into being on the device, as a gradient does. */
  TWINMEM_CREATE,
};

typedef struct twinmem_candidate {
  int32_t id;
  int32_t kind; /* A twinmem_kind. */
  const char* name;
  int64_t bytes;    /* Zero while the tensor has no payload. */
  int64_t last_use; /* Counted from the start of this iteration; negative for an earlier one. */
  int64_t next_use; /* Past the compute list's end for the next iteration, or TWINMEM_NEVER. */
  bool dirty;       /* Evicting it takes a copy to the host. */
  bool on_device;
  bool pinned;
} twinmem_candidate;

/* One entry of the compute list. */
typedef struct twinmem_use {
  int32_t id;
  int32_t access;          /* A twinmem_access. */
  int64_t bytes;           /* The tensor's size when it was traced. */
  int64_t released_at;     /* The first index at which this use no longer pins the tensor. */
  int64_t non_model_bytes; /* The peak of other device memory in its period. */
  double period_seconds;   /* The compute time until the next adjustment; zero if not known. */
  bool adjusts;            /* The layout was adjusted after this use. */
} twinmem_use;

/* The situation at one adjustment. It, and all that it points to, is good during one call. */
typedef struct twinmem_context twinmem_context;
struct twinmem_context {
  bool warmup;           /* There is no trace yet. */
  bool on_trace;         /* The trace foresaw the latest use. */
  int64_t compute_index; /* The place of the latest use; -1 before an iteration's first. */
  int64_t needed_bytes;  /* What evict must free. Zero in the other calls. */

  int64_t capacity_bytes;   /* Device memory that the process may use for everything. */
  int64_t model_data_bytes; /* The cap on model data alone, or TWINMEM_NEVER. */
  int64_t slack_bytes;      /* The part of the capacity left for fragmentation. */
  int64_t non_model_bytes;  /* Other device memory in this period. */
  int64_t room_bytes;       /* All that the limits and the trace allow for model data now. */
  int64_t model_bytes;      /* Model data on the device. */
  int64_t held_bytes;       /* The part of that which can be evicted. */
  int64_t demand_bytes;     /* Tensors in use that are not on the device yet. */
  const int32_t* demand;    /* Their ids. */
  int64_t demand_count;

  int64_t id_count; /* One more than the highest id. */
  int64_t candidate_count;
  int64_t use_count;           /* The length of the compute list; zero in warm-up. */
  int64_t trace_number;        /* Changes whenever the trace does. */
  double h2d_bytes_per_second; /* Zero when not measured. */
  double d2h_bytes_per_second;

  /* Any tensor, evictable or not. False for an unknown id. */
  bool (*tensor)(const twinmem_context* context, int32_t id, twinmem_candidate* tensor);
  /* The evictable tensor that follows `previous` in a twinmem_order. TWINMEM_NO_ID stands before
   * the first and after the last. */
  int32_t (*candidate_after)(const twinmem_context* context, int32_t order, int32_t previous);
  /* False for an index outside the compute list. */
  bool (*use)(const twinmem_context* context, int64_t index, twinmem_use* use);
};

/* A list that twinmem owns and the plug-in fills. */
typedef struct twinmem_ids twinmem_ids;
struct twinmem_ids {
  void (*push)(twinmem_ids* ids, int32_t id);
};

/* Each function returns NULL, or the reason why it failed: a text that stays good until the next
 * call. Only `evict` is required. Calls for one state never overlap, but may come from any thread.
 */
typedef struct twinmem_policy {
  uint32_t version; /* TWINMEM_PLUGIN_VERSION. It stays the first field in every version. */
  const char* name;
  /* Pushes candidates, best first, that hold at least needed_bytes. */
  const char* (*evict)(void* state, const twinmem_context* request, twinmem_ids* victims);
  /* Sets the model data to aim for now. *bytes starts as room_bytes. */
  const char* (*budget_bytes)(void* state, const twinmem_context* context, int64_t* bytes);
  /* Pushes tensors to bring in, most urgent first, and dirty ones to copy to the host early. */
  const char* (*prefetch)(void* state, const twinmem_context* context, twinmem_ids* fetch,
                          twinmem_ids* write_back);
  /* Makes the state of one policy object. `options` is the user's text, or empty. */
  const char* (*create)(const char* options, void** state);
  void (*destroy)(void* state);
} twinmem_policy;

/* The function that every plug-in exports. */
__attribute__((visibility("default"))) const twinmem_policy* twinmem_plugin(void);
/* Optional. If it returns true, activations are among the candidates and in the compute list, and
 * count in model_bytes, held_bytes, demand_bytes and room_bytes. */
__attribute__((visibility("default"))) bool twinmem_plugin_places_activations(void);

#ifdef __cplusplus
}
#endif

#endif
