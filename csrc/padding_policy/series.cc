#include "padding_policy/series.h"

#include <algorithm>
#include <set>

namespace torch_tpu::padding_policy {
namespace {

// If at most this many distinct shapes occur between two reviews, stop padding and compile each
// exactly.
constexpr size_t kMostSettled = 4;

bool Has(const std::vector<Hash>& keys, const Hash& key) {
  return std::ranges::count(keys, key) > 0;
}

PatternRef Covering(const PatternRef& pattern, const Kernel& kernel,
                    Series::Comparisons& comparisons) {
  if (kernel.id == pattern->first->id) return pattern;
  PatternRef& covering =
      comparisons[Hash(pattern->first->id).Add(pattern->dynamism.id()).Add(kernel.id)];
  if (!covering) {
    auto wider = std::make_shared<Pattern>(*pattern);
    wider->dynamism.AddDifferences(pattern->first->body, kernel.body);
    covering = wider->dynamism.id() == pattern->dynamism.id() ? pattern : wider;
  }
  return covering;
}

}  // namespace

Hash Series::KeyOf(const Piece& piece) {
  Hash key;
  for (const Node& node : piece.nodes) key.Add(node.kernel->op).Add(node.kernel->structure);
  for (int code : piece.wiring) key.Add(code);
  return key;
}

bool Series::Add(const Recording& recording, const Liveness& liveness, const Piece& piece,
                 Comparisons& comparisons) {
  if (patterns_.empty()) {
    for (const Node& node : piece.nodes)
      patterns_.push_back(std::make_shared<Pattern>(node.kernel));
  }
  for (size_t i = 0; i < patterns_.size(); ++i) {
    patterns_[i] = Covering(patterns_[i], *piece.nodes[i].kernel, comparisons);
  }
  if (!is_padding_ && !Has(members_, piece.key)) {
    members_.push_back(piece.key);
    is_padding_ = members_.size() > 1 && members_.size() > Threshold(recording, liveness, piece);
  }
  return is_padding_ && !HasSettledOn(piece.key);
}

bool Series::StaysExact(const Piece& piece) const {
  return !is_padding_ && (members_.empty() || Has(members_, piece.key));
}

// Returns how many shapes run exact before padding starts. A job with fixed shapes has a few shapes
// too: it may have a smaller last batch, or a loop that reads a statistic of each weight.
size_t Series::Threshold(const Recording& recording, const Liveness& liveness,
                         const Piece& piece) const {
  bool grows = false;
  bool jumps = false;
  bool reads_weight = false;
  std::set<int> uploads;
  for (size_t i = 0; i < patterns_.size(); ++i) {
    const Node& node = piece.nodes[i];
    const Kernel& first = *patterns_[i]->first;
    for (size_t k = 0; k < first.body.arguments.size(); ++k) {
      int slot = recording.OperandsOf(node)[k];
      const DataRef& data = recording.slots[slot];
      if (data->type() == first.body.arguments[k].type) continue;
      if (data->padding()) return 1;
      if (!data->buffer() || !liveness.Outlasts(slot)) continue;
      if (!c10::isFloatingType(data->type().dtype)) continue;
      if (data->is_upload()) uploads.insert(slot);
      reads_weight |= !data->is_upload();
    }
    for (size_t k = 0; k < first.results.size(); ++k) {
      const Dims &then = first.results[k].type->shape, &now = node.kernel->results[k].type->shape;
      for (size_t dim = 0; dim < now.size(); ++dim) {
        grows |= now[dim] > then[dim];
        jumps |= now[dim] < then[dim] || now[dim] > then[dim] + 1 + then[dim] / 4;
      }
    }
  }
  // The stages of a convolutional network are blocks of the same ops, on weights of other sizes.
  constexpr size_t kLeastWeightsOfBlock = 3;
  if (!recording.ends.empty() && uploads.size() >= kLeastWeightsOfBlock) return 8;
  if (grows && !jumps) return 1;
  return reads_weight ? 8 : 2;
}

// Shapes that have stopped changing get exact programs after all.
bool Series::HasSettledOn(const Hash& key) {
  if (Has(settled_, key)) return true;
  if (recent_.size() <= kMostSettled && !Has(recent_, key)) recent_.push_back(key);
  if (++runs_ == runs_per_review_) {
    if (recent_.size() <= kMostSettled) {
      settled_ = recent_;
      // Batches that are sorted by length would otherwise compile at every review.
      runs_per_review_ *= 2;
    }
    recent_.clear();
    runs_ = 0;
  }
  return false;
}

}  // namespace torch_tpu::padding_policy
