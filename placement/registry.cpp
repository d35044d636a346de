#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/fail.h>

namespace twinmem {

std::shared_ptr<PlacementPolicy> make_policy(std::string_view name) {
  if (name == "auto") return std::make_shared<policies::Auto>();
  if (name == "cpu") return std::make_shared<policies::Cpu>();
  if (name == "cuda") return std::make_shared<policies::Cuda>();
  detail::fail<InvalidArgumentError>("there is no policy named \"", name,
                                     "\". The names are auto, cpu and cuda");
}

}  // namespace twinmem
