#include "dispatch/long_cat.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include <set>
#include <span>

#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"
#include "dispatch/segments.h"
#include "hlo/shape.h"
#include "trace/result_strides.h"
#include "trace/trace.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

constexpr size_t kGroupSize = 32;
// Groups cost one more copy of the elements, which a list up to this long is not worth.
constexpr size_t kLongestWholeList = 128;

// Returns how many of the first parts are equal views of one storage, at evenly spaced offsets.
size_t EvenlySpacedCount(at::TensorList parts) {
  const Tensor& first = parts[0];
  auto step_to = [&](size_t i) {
    return parts[i].storage_offset() - parts[i - 1].storage_offset();
  };
  size_t count = 1;
  for (; count < parts.size(); ++count) {
    const Tensor& part = parts[count];
    bool is_like_first = part.is_alias_of(first) && part.dtype() == first.dtype() &&
                         part.sizes() == first.sizes() && part.strides() == first.strides();
    if (!is_like_first || step_to(count) != step_to(1)) break;
  }
  return count;
}

// Concatenates evenly spaced views, which are the rows of one larger view.
Tensor JoinedViews(at::TensorList views, int64_t dim) {
  int64_t step = views[1].storage_offset() - views[0].storage_offset();
  const Tensor& lowest = step < 0 ? views.back() : views.front();
  Tensor rows = lowest.as_strided(hlo::Join({std::ssize(views)}, lowest.sizes().vec()),
                                  hlo::Join({std::abs(step)}, lowest.strides().vec()));
  dim = c10::maybe_wrap_dim(dim, lowest.dim());
  return (step < 0 ? rows.flip(0) : rows).movedim(0, dim).flatten(dim, dim + 1);
}

// The results of `unbind` or `split`, and the gradients of a `stack` or a `cat`, are evenly spaced
// views. Each would otherwise be a slice for XLA to compile.
std::vector<Tensor> WithViewsJoined(at::TensorList parts, int64_t dim) {
  std::vector<Tensor> joined;
  while (!parts.empty()) {
    size_t count = EvenlySpacedCount(parts);
    if (count <= kGroupSize) count = 1;
    joined.push_back(count == 1 ? parts[0] : JoinedViews(parts.slice(0, count), dim));
    parts = parts.slice(count);
  }
  return joined;
}

// A write of a lost part would be skipped, where the whole result has to be lost.
bool CanBeWritten(at::TensorList parts) {
  if (trace::Trace::Current()) return false;
  auto state = device::DeviceState::Lock(parts[0].device().index());
  return std::ranges::none_of(parts, [](const Tensor& part) {
    const tape::DataRef& data = device::StateOf(part).data;
    return data && data->is_lost();
  });
}

// Whether the parts are the results of a loop over segments, whose sizes change with every batch.
bool AreOfSegments(c10::ArrayRef<c10::IValue> parts, int64_t dim) {
  if (parts.size() < 2 || dim != 0) return false;
  Dims counts;
  for (const c10::IValue& part : parts) {
    if (part.toTensor().dim() == 0) return false;
    counts.push_back(part.toTensor().size(0));
  }
  return Segments::OfThisThread().WereVisited(counts);
}

// Whether the parts were computed by many programs, as the losses or predictions of a loop are.
// Such a list is unlikely to come again with the same length and shapes.
bool WasCollected(at::TensorList parts) {
  auto state = device::DeviceState::Lock(parts[0].device().index());
  std::set<tape::Ticket> programs;
  for (const Tensor& part : parts) {
    const tape::DataRef& data = device::StateOf(part).data;
    if (data) programs.insert(data->ticket());
  }
  return programs.size() > kGroupSize;
}

// Joins parts into tensors that have the dtype and the memory format of the whole result.
class Joiner {
 public:
  Joiner(const Tensor& result, c10::Device device, int64_t dim)
      : shape_(result.sizes().vec()),
        options_(result.options().device(device).memory_format(result.suggest_memory_format())),
        dim_(c10::maybe_wrap_dim(dim, result.dim())) {}

  // Groups of equal parts are calls of the same kernel.
  std::vector<Tensor> InGroups(std::vector<Tensor> parts) const {
    do {
      std::vector<Tensor> groups;
      for (size_t i = 0; i < parts.size(); i += kGroupSize) {
        auto group = at::TensorList(parts).slice(i, std::min(kGroupSize, parts.size() - i));
        groups.push_back(RoomFor(group));
        Record("join_", {groups.back(), group, dim_});
      }
      parts = std::move(groups);
    } while (parts.size() > kLongestWholeList);
    return parts;
  }

  // Launches a program for each group of equal parts, and for each other part. The position in the
  // result is a runtime scalar, so lists of any length share those few programs.
  Tensor ByLaunches(at::TensorList parts) const {
    Dims starts = {0};
    for (const Tensor& part : parts) starts.push_back(starts.back() + part.size(dim_));
    Cut();
    // Filling the result gives its array the real shape, whose padding every write can then keep.
    Tensor whole = RoomFor(parts).zero_();
    Cut();
    for (size_t next = 0; next < parts.size();) {
      // The last group overlaps the one before it, so that it is as large as the others.
      size_t first = std::min(next, parts.size() - kGroupSize), end = first + kGroupSize;
      if (!AreEqualInSize(parts.slice(first, kGroupSize))) {
        first = next;
        end = next + 1;
      }
      Record("join_", {whole.slice(dim_, starts[first], starts[end]),
                       parts.slice(first, end - first), dim_});
      Cut();
      next = end;
    }
    return whole;
  }

  // Each write touches one segment, and so becomes a program that all sizes share.
  Tensor BySegments(at::TensorList parts) const {
    Tensor whole = RoomFor(parts).zero_();
    for (int64_t start = 0; const Tensor& part : parts) {
      Record("join_", {whole.narrow(dim_, start, part.size(dim_)), std::vector{part}, dim_});
      start += part.size(dim_);
    }
    return whole;
  }

 private:
  Tensor RoomFor(at::TensorList parts) const {
    Dims shape = shape_;
    shape[dim_] = 0;
    for (const Tensor& part : parts) shape[dim_] += part.size(dim_);
    return at::empty(shape, options_);
  }

  bool AreEqualInSize(at::TensorList parts) const {
    return std::ranges::all_of(
        parts, [&](const Tensor& part) { return part.size(dim_) == parts[0].size(dim_); });
  }

  void Cut() const {
    auto state = device::DeviceState::Lock(options_.device().index());
    state->recorder().Report(tape::CutReason::kLongList);
  }

  Dims shape_;
  at::TensorOptions options_;
  int64_t dim_;
};

}  // namespace

void ShortenList(const trace::Overload& overload, trace::Stack& stack) {
  std::span arguments = std::span(stack).last(overload.schema.arguments().size());
  int64_t dim = arguments[1].toInt();
  bool are_of_segments = AreOfSegments(arguments[0].toListRef(), dim);
  if (arguments[0].toListRef().size() <= kGroupSize && !are_of_segments) return;
  std::vector<Tensor> parts = arguments[0].toTensorVector();
  c10::Device device = parts[0].device();
  // The call itself raises for a scalar or a part on another device, and falls back for complex32.
  auto is_usual = [&](const Tensor& part) {
    return device::IsTpu(part) && part.device() == device && part.dim() > 0 &&
           part.scalar_type() != DType::ComplexHalf;
  };
  if (!std::ranges::all_of(parts, is_usual)) return;
  std::erase_if(parts, [](const Tensor& part) { return part.numel() == 0; });

  std::vector<Tensor> fewer = WithViewsJoined(parts, dim);
  bool was_collected = fewer.size() > kGroupSize && CanBeWritten(fewer) && WasCollected(fewer);
  are_of_segments = are_of_segments && CanBeWritten(parts);
  bool is_short = fewer.size() == parts.size() && parts.size() <= kLongestWholeList;
  if (is_short && !was_collected && !are_of_segments) return;

  // The meta function raises PyTorch's errors, which name a part by its place in the whole list.
  Tensor result = trace::RunMeta(*overload.implementation, {arguments[0], dim}).at(0);
  for (size_t out : overload.written) {
    for (const Tensor& part : parts) at::assert_no_overlap(arguments[out].toTensor(), part);
  }
  Joiner joiner(result, device, dim);
  if (are_of_segments) {
    arguments[0] = std::vector{joiner.BySegments(parts)};
  } else if (was_collected) {
    arguments[0] = std::vector{joiner.ByLaunches(fewer)};
  } else {
    arguments[0] = joiner.InGroups(fewer);
  }
}

}  // namespace torch_tpu::dispatch
