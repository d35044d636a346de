/* A placement policy as a plug-in. It evicts by furthest next use, and fetches the next few uses
 * early. Its option is how many, as in "./look_ahead.so:4". */
#include <stdlib.h>

#include <twinmem/placement/plugin.h>

static const char* create(const char* options, void** state) {
  char* end = NULL;
  const long depth = *options == '\0' ? 2 : strtol(options, &end, 10);
  if (depth < 0 || (end != NULL && *end != '\0')) return "the option is a number of uses";
  *state = malloc(sizeof depth);
  if (*state == NULL) return "out of memory";
  *(long*)*state = depth;
  return NULL;
}

static const char* evict(void* state, const twinmem_context* request, twinmem_ids* victims) {
  (void)state;
  twinmem_candidate tensor = {.id = TWINMEM_NO_ID};
  for (int64_t freed = 0; freed < request->needed_bytes; freed += tensor.bytes) {
    const int32_t id = request->candidate_after(request, TWINMEM_FURTHEST_NEXT_USE, tensor.id);
    if (!request->tensor(request, id, &tensor)) break;
    victims->push(victims, id);
  }
  return NULL;
}

static const char* prefetch(void* state, const twinmem_context* context, twinmem_ids* fetch,
                            twinmem_ids* write_back) {
  (void)write_back;
  twinmem_use use;
  for (long ahead = 1; context->on_trace && ahead <= *(long*)state; ++ahead) {
    if (!context->use(context, context->compute_index + ahead, &use)) break;
    fetch->push(fetch, use.id);
  }
  return NULL;
}

const twinmem_policy* twinmem_plugin(void) {
  static const twinmem_policy policy = {.version = TWINMEM_PLUGIN_VERSION,
                                        .name = "look_ahead",
                                        .evict = evict,
                                        .prefetch = prefetch,
                                        .create = create,
                                        .destroy = free};
  return &policy;
}
