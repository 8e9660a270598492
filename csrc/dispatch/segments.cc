#include "dispatch/segments.h"

#include <algorithm>
#include <numeric>

namespace torch_tpu::dispatch {
namespace {

constexpr int64_t kMostSegments = 1024;
constexpr int64_t kMostRowsOfSegments = int64_t{1} << 30;

// Segments of one size have fixed shapes, as have those of a mask's zeros and ones.
bool AreUneven(const Dims& bounds) {
  Dims counts(bounds.size());
  std::adjacent_difference(bounds.begin(), bounds.end(), counts.begin());
  auto [least, most] = std::minmax_element(counts.begin() + 1, counts.end());
  return *least >= 0 && *most > std::max<int64_t>(*least, 1);
}

// Returns the rows that the tensor covers along `dim`, if they are whole rows of its storage.
std::optional<Segment> RowsAlong(const at::Tensor& tensor, int64_t dim) {
  int64_t row = 1;
  for (int64_t other = 0; other < tensor.dim(); ++other) {
    if (other != dim) row *= tensor.size(other);
  }
  auto capacity = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  int64_t offset = tensor.storage_offset();
  if (tensor.stride(dim) != row || offset % row != 0 || capacity % row != 0) return std::nullopt;
  return Segment{capacity / row, offset / row, tensor.size(dim)};
}

}  // namespace

Segments& Segments::OfThisThread() {
  thread_local Segments segments;
  return segments;
}

void Segments::OnRead(const at::Tensor& host) {
  bool is_long = host.scalar_type() == DType::Long;
  if (!is_long && host.scalar_type() != DType::Int) return;
  if (host.dim() != 1 || host.numel() < 2 || host.numel() > kMostSegments) return;
  partitions_.clear();
  Dims ends = {0}, sums = {0};
  for (int64_t i = 0; i < host.numel(); ++i) {
    int64_t place = i * host.stride(0);
    int64_t value =
        is_long ? host.const_data_ptr<int64_t>()[place] : host.const_data_ptr<int32_t>()[place];
    if (value < 0 || value > kMostRowsOfSegments) return;
    ends.push_back(value);
    sums.push_back(sums.back() + value);
  }
  for (const Dims& bounds : {sums, ends}) {
    if (AreUneven(bounds)) partitions_.push_back({bounds});
  }
}

bool Segments::OnCall(const trace::Call& call, tape::Phase phase) {
  if (phase != tape::Phase::kBackward && partitions_.empty()) return false;
  for (const trace::Call::Operand& operand : call.operands) {
    // Nothing tells two rounds of no tokens apart, so each of their calls counts as a round.
    if (phase == tape::Phase::kBackward && operand.tensor->numel() == 0 &&
        operand.tensor->dim() > 1) {
      new_round_ = 0;
      return false;
    }
    std::optional<Segment> segment = Find(*operand.tensor, phase);
    if (!segment) continue;
    // One loop may begin at the segment at which another has ended.
    Hash round = segment->id().Add(static_cast<uint64_t>(phase)).Add(operand.written);
    if (std::exchange(round_, round) != round) new_round_ = static_cast<int>(segment->count);
    return true;
  }
  return false;
}

bool Segments::WereVisited(const Dims& counts) {
  Segment segment{.total = std::reduce(counts.begin(), counts.end())};
  for (int64_t count : counts) {
    segment.start += std::exchange(segment.count, count);
    if (count > 0 && !visited_.Find(segment.id())) return false;
  }
  return segment.total > 0;
}

std::optional<Segment> Segments::Find(const at::Tensor& tensor, tape::Phase phase) {
  if (tensor.nbytes() == tensor.storage().nbytes() || tensor.numel() == 0) return std::nullopt;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    std::optional<Segment> rows = RowsAlong(tensor, dim);
    if (!rows) continue;
    if (phase == tape::Phase::kBackward ? visited_.Find(rows->id()) != nullptr : Visit(*rows))
      return rows;
  }
  return std::nullopt;
}

bool Segments::Visit(const Segment& segment) {
  std::array span = {segment.start, segment.start + segment.count};
  for (auto& [bounds, reached] : partitions_) {
    if (bounds.back() != segment.total || segment.start > reached) continue;
    if (std::ranges::search(bounds, span).empty()) continue;
    reached = std::max(reached, span[1]);
    return visited_[segment.id()] = true;
  }
  return false;
}

}  // namespace torch_tpu::dispatch
