#include <twinmem/runtime/detail/optim/kernels/adam_math.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>

namespace twinmem::detail {
namespace {

constexpr std::int32_t kStretch = 64;

template <typename Weight, typename Gradient, typename Moment>
class Arrays {
 public:
  explicit Arrays(const AdamJob& job)
      : first_(job.first),
        weight_(static_cast<typename Weight::Value*>(job.weight)),
        extra_(static_cast<typename Weight::Extra*>(job.extra)),
        gradient_(static_cast<const typename Gradient::Value*>(job.gradient)),
        exp_avg_(static_cast<typename Moment::Value*>(job.exp_avg)),
        exp_avg_sq_(static_cast<typename Moment::Value*>(job.exp_avg_sq)) {}

  TWINMEM_KERNEL_INLINE void prefetch(std::int64_t begin) const {
    prefetch_stretch<kStretch>(weight_ + begin);
    if constexpr (Weight::kHasExtra) prefetch_stretch<kStretch>(extra_ + begin);
    prefetch_stretch<kStretch>(gradient_ + begin);
    prefetch_stretch<kStretch>(exp_avg_ + begin);
    prefetch_stretch<kStretch>(exp_avg_sq_ + begin);
  }

  TWINMEM_KERNEL_INLINE void update(const AdamStep& rule, std::int64_t begin,
                                    std::int32_t count) const {
    const auto first = static_cast<std::uint32_t>(first_ + begin);
    TWINMEM_INDEPENDENT
    for (std::int32_t i = 0; i < count; ++i) {
      const std::int64_t at = begin + i;
      typename Weight::Extra none{};
      rule.apply<Weight, Gradient, Moment>(first + i, weight_[at],
                                           Weight::kHasExtra ? extra_[at] : none, gradient_[at],
                                           exp_avg_[at], exp_avg_sq_[at]);
    }
  }

 private:
  std::int64_t first_;
  typename Weight::Value* weight_;
  typename Weight::Extra* extra_;
  const typename Gradient::Value* gradient_;
  typename Moment::Value* exp_avg_;
  typename Moment::Value* exp_avg_sq_;
};

template <typename Weight, typename Gradient, typename Moment>
struct UpdateLoop {
  const AdamJob& job;

  TWINMEM_KERNEL_INLINE void operator()(std::int64_t begin, std::int64_t end) const {
    const AdamStep rule(job.settings, *job.verdict, *job.step, job.seed);
    const Arrays<Weight, Gradient, Moment> arrays(job);
    for (; begin + kPrefetchAhead + kStretch <= end; begin += kStretch) {
      arrays.prefetch(begin + kPrefetchAhead);
      arrays.update(rule, begin, kStretch);
    }
    arrays.update(rule, begin, static_cast<std::int32_t>(end - begin));
  }
};

}  // namespace

void adam_on_cpu(const AdamJob& job) {
  if (job.verdict->skip != 0) return;
  with_adam_formats(job, [&]<typename W, typename G, typename M>(W, G, M) {
    run_in_parallel(UpdateLoop<W, G, M>{job}, job.count);
  });
}

}  // namespace twinmem::detail
