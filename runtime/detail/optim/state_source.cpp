#include <algorithm>
#include <optional>

#include <twinmem/runtime/detail/checkpoint/streaming.h>
#include <twinmem/runtime/detail/optim/kernels/codes.h>
#include <twinmem/runtime/detail/optim/kernels/conversions.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>
#include <twinmem/runtime/detail/optim/state_source.h>
#include <twinmem/runtime/detail/torch/key.h>

namespace twinmem::detail {
namespace {

using namespace adam_keys;

constexpr std::int64_t kWindowElements = std::int64_t{2048} * kCodeBlock;

template <typename T>
std::span<T> span_of(const at::Tensor& flat) {
  return {static_cast<T*>(flat.data_ptr()), static_cast<std::size_t>(flat.numel())};
}

at::Tensor as_type(const at::Tensor& flat, c10::ScalarType type) {
  return flat.scalar_type() == type ? flat : staging_tensor(flat.numel(), type).copy_(flat);
}

/// A run of a weight's elements, with each part of their state in whichever form is asked for.
class Window {
 public:
  Window(const StateSource& source, const at::Tensor& weight, std::int64_t begin,
         std::int64_t first, std::int64_t count)
      : source_(source), weight_(weight), first_(first), in_whole_(begin + first), count_(count) {}

  at::Tensor get(const StatePart& part) {
    if (has(part.key, part.dtype)) return read(part.key);
    if (!part.is_moment()) return master_as(part);
    if (!first_moment_.defined()) widen();
    if (part.key == kFirst) return as_type(first_moment_, part.dtype);
    if (part.key == kSecond) return as_type(second_moment_, part.dtype);
    if (!scales_.defined()) encode();
    if (part.key == kScales) return scales_;
    return part.key == kFirstCodes ? first_codes_ : second_codes_;
  }

 private:
  [[nodiscard]] bool has(std::string_view key, c10::ScalarType dtype) const {
    const StatePart* part = source_.find(key);
    return part != nullptr && part->dtype == dtype;
  }

  [[nodiscard]] at::Tensor read(std::string_view key) const {
    const StatePart& part = *source_.find(key);
    const std::int64_t first = in_whole_ / part.elements_per_item;
    at::Tensor items = staging_tensor(part.items(in_whole_ + count_) - first, part.dtype);
    source_.read(part, first, items);
    return items;
  }

  [[nodiscard]] WideMoments wide() const {
    return {span_of<float>(first_moment_), span_of<float>(second_moment_)};
  }
  [[nodiscard]] CodedMoments coded() const {
    return {span_of<std::int8_t>(first_codes_).data(), span_of<std::uint8_t>(second_codes_).data(),
            span_of<std::uint32_t>(scales_).data()};
  }

  void widen() {
    if (source_.find(kFirst) != nullptr) {
      first_moment_ = as_type(read(kFirst), c10::kFloat);
      second_moment_ = as_type(read(kSecond), c10::kFloat);
      return;
    }
    first_codes_ = read(kFirstCodes);
    second_codes_ = read(kSecondCodes);
    scales_ = read(kScales);
    first_moment_ = staging_tensor(count_, c10::kFloat);
    second_moment_ = staging_tensor(count_, c10::kFloat);
    decode_moments(coded(), in_whole_ % kCodeBlock, wide());
  }

  void encode() {
    first_codes_ = staging_tensor(count_, c10::kChar);
    second_codes_ = staging_tensor(count_, c10::kByte);
    scales_ = staging_tensor(divide_up(count_, std::int64_t{kCodeBlock}), c10::kInt);
    encode_moments(wide(), coded());
  }

  /// A stock optimizer has no master, and spoils one that passes through it by casting it.
  [[nodiscard]] at::Tensor master_as(const StatePart& part) const {
    at::Tensor made = staging_tensor(count_, part.dtype);
    if (part.dtype == c10::kChar && has(kRemainder, c10::kShort)) {
      narrow_remainders(span_of<std::int16_t>(read(kRemainder)), span_of<std::int8_t>(made).data());
    } else if (part.dtype == c10::kChar && has(kMaster, c10::kFloat)) {
      masters_to_remainders(span_of<float>(read(kMaster)), span_of<std::int8_t>(made).data());
    } else if (part.dtype == c10::kShort && has(kRemainder, c10::kChar)) {
      widen_remainders(span_of<std::int8_t>(read(kRemainder)), span_of<std::int16_t>(made).data());
    } else if (part.key == kMaster && has(kRemainder, c10::kChar)) {
      const at::Tensor weights = staging_tensor(count_, weight_.scalar_type());
      read_elements(weight_, first_, weights);
      remainders_to_masters(span_of<std::int8_t>(read(kRemainder)),
                            span_of<std::uint16_t>(weights).data(), span_of<float>(made).data());
    } else {
      made.zero_();
    }
    return made;
  }

  const StateSource& source_;
  const at::Tensor& weight_;
  std::int64_t first_;
  std::int64_t in_whole_;
  std::int64_t count_;
  at::Tensor first_moment_;
  at::Tensor second_moment_;
  at::Tensor first_codes_;
  at::Tensor second_codes_;
  at::Tensor scales_;
};

}  // namespace

StateSource StateSource::of(std::vector<StateTensor> tensors, std::int64_t begin) {
  StateSource source;
  for (const auto& [part, tensor] : tensors) {
    source.parts.push_back(part);
    source.parts.back().dtype = tensor.scalar_type();
  }
  source.read = [tensors = std::move(tensors), begin](const StatePart& part, std::int64_t first,
                                                      const at::Tensor& items) {
    const auto has_key = [&](const StateTensor& each) { return each.part.key == part.key; };
    read_elements(std::ranges::find_if(tensors, has_key)->tensor,
                  first - begin / part.elements_per_item, items);
  };
  return source;
}

const StatePart* StateSource::find(std::string_view key) const {
  const auto* found = std::ranges::find(parts, key, &StatePart::key);
  return found != parts.end() ? found : nullptr;
}

void fill_state(const StateSource& source, std::span<const StateTensor> targets,
                const at::Tensor& weight, std::int64_t begin) {
  if (targets.empty()) return;
  const WithoutModes unseen;
  std::int64_t stride = kWindowElements;
  for (const auto& [part, tensor] : targets) {
    stride = round_up(stride, part.elements_per_item);
    // Memory in another order, such as channels-last, can only be written whole.
    if (!tensor.is_contiguous()) stride = std::max(stride, weight.numel());
  }
  for (std::int64_t first = 0; first < weight.numel(); first += stride) {
    Window window(source, weight, begin, first, std::min(stride, weight.numel() - first));
    for (const auto& [part, tensor] : targets) {
      write_elements(tensor, first / part.elements_per_item, window.get(part));
    }
  }
}

}  // namespace twinmem::detail
