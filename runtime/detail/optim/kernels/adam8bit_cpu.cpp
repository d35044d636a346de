#include <array>

#include <twinmem/runtime/detail/optim/kernels/adam8bit_math.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>

namespace twinmem::detail {
namespace {

static_assert(kCpuGrain % kCodeBlock == 0);

template <typename Weight, typename Gradient>
struct UpdateLoop {
  const Adam8bitJob& job;

  TWINMEM_KERNEL_INLINE void operator()(std::int64_t begin, std::int64_t end) const {
    const AdamStep step(job.settings, *job.verdict, *job.step, job.seed);
    for (; begin + kCodeBlock <= end; begin += kCodeBlock) {
      if (begin + kPrefetchAhead < end) prefetch(begin + kPrefetchAhead);
      update(step, begin, kCodeBlock);
    }
    if (begin < end) update(step, begin, static_cast<std::int32_t>(end - begin));
  }

  TWINMEM_KERNEL_INLINE void prefetch(std::int64_t begin) const {
    prefetch_stretch<kCodeBlock>(static_cast<typename Weight::Value*>(job.weight) + begin);
    prefetch_stretch<kCodeBlock>(static_cast<const typename Gradient::Value*>(job.gradient) +
                                 begin);
    if constexpr (Weight::kHasExtra) prefetch_stretch<kCodeBlock>(job.remainders + begin);
    prefetch_stretch<kCodeBlock>(job.first_codes + begin);
    prefetch_stretch<kCodeBlock>(job.second_codes + begin);
  }

  TWINMEM_KERNEL_INLINE void update(const AdamStep& step, std::int64_t begin,
                                    std::int32_t count) const {
    auto* weights = static_cast<typename Weight::Value*>(job.weight) + begin;
    const auto* gradients = static_cast<const typename Gradient::Value*>(job.gradient) + begin;
    std::int8_t* remainders = Weight::kHasExtra ? job.remainders + begin : nullptr;
    std::int8_t* first_codes = job.first_codes + begin;
    std::uint8_t* second_codes = job.second_codes + begin;
    const BlockRandom random(step, job, begin);
    std::uint32_t& scales = job.scales[begin / kCodeBlock];

    alignas(64) std::array<float, kCodeBlock> firsts;
    alignas(64) std::array<float, kCodeBlock> seconds;
    Extremes extremes;
    const BlockCodes before(scales);
    TWINMEM_INDEPENDENT
    for (std::int32_t i = 0; i < count; ++i) {
      Uncoded element{before.first(first_codes[i]), before.second(second_codes[i]), random.at(i)};
      std::int8_t none = 0;
      element.update<Weight>(step, Gradient::load(gradients[i]), weights[i],
                             Weight::kHasExtra ? remainders[i] : none);
      extremes.add(element.first, element.second);
      firsts[i] = element.first;
      seconds[i] = element.second;
    }
    const BlockCodes after(extremes);
    TWINMEM_INDEPENDENT
    for (std::int32_t i = 0; i < count; ++i) {
      Uncoded{firsts[i], seconds[i], random.at(i)}.code(after, first_codes[i], second_codes[i]);
    }
    scales = after.scales();
  }
};

}  // namespace

void adam8bit_on_cpu(const Adam8bitJob& job) {
  if (job.verdict->skip != 0) return;
  with_formats(job, [&]<typename W, typename G>(W, G) {
    run_in_parallel(UpdateLoop<W, G>{job}, job.count);
  });
}

}  // namespace twinmem::detail
