#include "tape/overlap.h"

namespace torch_tpu::tape {
namespace {

using Kind = hlo::Collective::Kind;

bool Is(const Node& node, Kind kind) {
  return node.collective && node.collective->collective.kind == kind;
}

// Returns the first reduction after the last product of the nodes, if they have a product.
std::optional<int> TrailingReduction(const Recording& recording, int begin, int end) {
  std::optional<int> reduction;
  for (int i = end - 1; i >= begin; --i) {
    const Node& node = recording.nodes[i];
    if (node.kernel->has_products) return reduction;
    if (Is(node, Kind::kReduceScatter) || Is(node, Kind::kAllReduce)) reduction = i;
  }
  return std::nullopt;
}

// Returns the last gather before the first product of the nodes, if they have a product.
std::optional<int> LeadingGather(const Recording& recording, int begin, int end) {
  std::optional<int> gather;
  for (int i = begin; i < end; ++i) {
    const Node& node = recording.nodes[i];
    if (node.kernel->has_products) return gather;
    if (Is(node, Kind::kAllGather)) gather = i;
  }
  return std::nullopt;
}

}  // namespace

void MoveEndsForOverlap(Recording& recording) {
  std::vector<int>& ends = recording.ends;
  for (size_t i = 0; recording.collectives > 0 && i + 1 < ends.size(); ++i) {
    // The optimizer must not share a program with the backward pass, whose failure it has to await.
    if (recording.nodes[ends[i]].phase == Phase::kOptimizer) return;
    if (auto reduction = TrailingReduction(recording, i > 0 ? ends[i - 1] : 0, ends[i])) {
      ends[i] = *reduction;
    } else if (auto gather = LeadingGather(recording, ends[i], ends[i + 1])) {
      ends[i] = *gather + 1;
    }
  }
}

}  // namespace torch_tpu::tape
