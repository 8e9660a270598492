#include "padding_policy/series.h"

#include <algorithm>
#include <set>

#include "base/settings.h"

namespace torch_tpu::padding_policy {
namespace {

// If at most this many distinct shapes occur between two reviews, stop padding and compile each
// exactly.
constexpr size_t kMostSettled = 4;
constexpr size_t kMostEarlyKeys = 1024;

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

// Fixed batches differ from each other in one size at most. Rows of token ids that differ in both
// their number and their length are ragged.
bool IsRagged(const Type& then, const Type& now) {
  std::set<std::pair<int64_t, int64_t>> changes;
  for (size_t dim = 0; dim < now.shape.size(); ++dim) {
    if (now.shape[dim] != then.shape[dim]) changes.emplace(then.shape[dim], now.shape[dim]);
  }
  return changes.size() > 1 && !c10::isFloatingType(now.dtype);
}

}  // namespace

bool IsSizedByValues(const Recording& recording, const Piece& piece) {
  auto is_sized = [&](int slot) { return recording.slots[slot]->is_sized_by_values; };
  return std::ranges::any_of(piece.inputs, is_sized) ||
         std::ranges::any_of(piece.results, is_sized);
}

Hash Series::KeyOf(const Piece& piece) {
  Hash key;
  for (const Node& node : piece.nodes) key.Add(node.kernel->op).Add(node.kernel->structure);
  for (int code : piece.wiring) key.Add(code);
  return key;
}

Series::Series(const Hash& key, const Piece& first)
    : key_(key), saved_(SavedSeries::Load(key, first)) {
  for (const Node& node : first.nodes) patterns_.push_back(std::make_shared<Pattern>(node.kernel));
  if (saved_) early_keys_ = saved_->early_keys;
}

bool Series::Add(const Recording& recording, const Liveness& liveness, const Piece& piece,
                 Shared& shared) {
  if (IsTimeForSaved(piece)) AdoptSaved();
  for (size_t i = 0; i < patterns_.size(); ++i) {
    PatternRef covering = Covering(patterns_[i], *piece.nodes[i].kernel, shared.comparisons);
    has_news_ |= covering->dynamism.id() != patterns_[i]->dynamism.id();
    patterns_[i] = std::move(covering);
  }
  if (early_keys_.size() < kMostEarlyKeys) early_keys_.insert(piece.key.Hex());
  is_declared_ |= settings().is_warming_up;
  if (!is_padding_ && !Has(members_, piece.key)) {
    members_.push_back(piece.key);
    is_padding_ = members_.size() > 1 &&
                  members_.size() > Threshold(recording, liveness, piece, shared.padded_sizes);
    has_news_ |= is_padding_;
  }
  return is_padding_ && !HasSettledOn(piece.key);
}

bool Series::StaysExact(const Piece& piece) const {
  return !is_padding_ && !IsTimeForSaved(piece) && (members_.empty() || Has(members_, piece.key));
}

bool Series::IsTimeForSaved(const Piece& piece) const {
  return saved_ && (settings().is_warming_up || !saved_->early_keys.contains(piece.key.Hex()));
}

void Series::AdoptSaved() {
  std::optional<SavedSeries> saved = std::exchange(saved_, std::nullopt);
  for (size_t i = 0; saved && i < patterns_.size(); ++i) {
    auto wider = std::make_shared<Pattern>(*patterns_[i]);
    wider->dynamism.Add(saved->dynamisms[i]);
    patterns_[i] = std::move(wider);
  }
  is_padding_ = true;
  has_news_ = false;
}

void Series::Save(const Piece& piece) {
  // Until it has adopted what the disk had, the series knows nothing more than the disk.
  if (saved_ || !std::exchange(has_news_, false)) return;
  SavedSeries series{.early_keys = early_keys_};
  for (const PatternRef& pattern : patterns_) series.dynamisms.push_back(pattern->dynamism);
  series.Store(key_, piece);
}

// Returns how many shapes run exact before padding starts. A job with fixed shapes has a few shapes
// too: it may have a smaller last batch, or a loop that reads a statistic of each weight.
size_t Series::Threshold(const Recording& recording, const Liveness& liveness, const Piece& piece,
                         const std::set<int64_t>& padded_sizes) const {
  if (is_declared_ || IsSizedByValues(recording, piece)) return 1;
  bool follows_padded_size = false;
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
      if (data->padding() || IsRagged(first.body.arguments[k].type, data->type())) return 1;
      if (!data->buffer() || !liveness.Outlasts(slot)) continue;
      if (!c10::isFloatingType(data->type().dtype)) continue;
      if (data->is_upload()) uploads.insert(slot);
      reads_weight |= !data->is_upload();
    }
    for (size_t k = 0; k < first.results.size(); ++k) {
      const Dims &then = first.results[k].type->shape, &now = node.kernel->results[k].type->shape;
      for (size_t dim = 0; dim < now.size(); ++dim) {
        follows_padded_size |= now[dim] != then[dim] && padded_sizes.contains(now[dim]);
        grows |= now[dim] > then[dim];
        jumps |= now[dim] < then[dim] || now[dim] > then[dim] + 1 + then[dim] / 4;
      }
    }
  }
  // The stages of a convolutional network are blocks of the same ops, on weights of other sizes.
  constexpr size_t kLeastWeightsOfBlock = 3;
  if (!recording.ends.empty() && uploads.size() >= kLeastWeightsOfBlock) return 8;
  if (grows && !jumps) return 1;
  if (reads_weight) return 8;
  return follows_padded_size ? 1 : 2;
}

// Shapes that have stopped changing get exact programs after all.
bool Series::HasSettledOn(const Hash& key) {
  if (is_declared_ || !settings().allows_compilation) return false;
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
