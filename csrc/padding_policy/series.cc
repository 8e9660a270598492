#include "padding_policy/series.h"

#include <algorithm>
#include <set>

#include "base/settings.h"

namespace torch_tpu::padding_policy {
namespace {

// If at most this many distinct shapes occur between two reviews, stop padding and compile each
// exactly.
constexpr size_t kMostSettled = 4;
constexpr size_t kMostEarlyKeys = 64;

template <typename Key>
bool Has(const std::vector<Key>& keys, const Key& key) {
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

// Whether the kernel could be a member of the pattern: it differs at most in what the pattern takes
// for dynamic, and its arguments and results have only the given sizes there.
bool Fits(const Kernel& kernel, const Pattern& pattern, const std::set<int64_t>& sizes) {
  const padding::Dynamism& dynamism = pattern.dynamism;
  for (const hlo::Values* values : {&kernel.body.arguments, &kernel.body.results}) {
    for (const hlo::Value& value : *values) {
      for (int64_t dim = 0; dim < value.rank(); ++dim) {
        if (dynamism.Pads(value, dim) && !sizes.contains(value.size(dim))) return false;
      }
    }
  }
  return dynamism.HashFixedExtents(kernel.body) == dynamism.HashFixedExtents(pattern.first->body);
}

// Whether an optimizer updates some rows of a large array, as it does for a sparse gradient.
bool UpdatesTable(const Node& node) {
  constexpr int64_t kLeastTableBytes = int64_t{1} << 20;
  const Kernel& kernel = *node.kernel;
  auto is_scatter = [](const hlo::Instruction& one) { return one.op == "stablehlo.scatter"; };
  return node.phase == Phase::kOptimizer && kernel.results.size() == 1 &&
         kernel.results[0].reuses >= 0 && kernel.results[0].type->bytes() >= kLeastTableBytes &&
         std::ranges::any_of(kernel.body.instructions, is_scatter);
}

}  // namespace

bool IsSizedByValues(const Recording& recording, const Piece& piece) {
  auto is_sized = [&](int slot) { return recording.slots[slot]->is_sized_by_values; };
  auto has_segment = [](const Node& node) { return node.segment_rows.has_value(); };
  return std::ranges::any_of(piece.nodes, has_segment) ||
         std::ranges::any_of(piece.inputs, is_sized) ||
         std::ranges::any_of(piece.results, is_sized);
}

Hash Series::KeyOf(const Piece& piece) {
  Hash key;
  for (const Node& node : piece.nodes) key.Add(node.kernel->op).Add(node.kernel->structure);
  // Padding a table would copy it at every step, so tables of different sizes share no series.
  for (const Node& node : piece.nodes) {
    if (UpdatesTable(node)) key.Add(node.kernel->results[0].type->bytes());
  }
  for (int code : piece.wiring) key.Add(code);
  return key;
}

Series::Series(const Hash& key, const Piece& first)
    : key_(key), saved_(SavedSeries::Load(key, first)) {
  for (const Node& node : first.nodes) patterns_.push_back(std::make_shared<Pattern>(node.kernel));
}

bool Series::Add(const Recording& recording, const Liveness& liveness, const Piece& piece,
                 Shared& shared) {
  if (IsTimeForSaved(piece)) AdoptSaved();
  bool is_first = members_.empty() && !is_padding_;
  bool has_learned = false;
  for (size_t i = 0; i < patterns_.size(); ++i) {
    PatternRef covering = Covering(patterns_[i], *piece.nodes[i].kernel, shared.comparisons);
    has_learned |= covering->dynamism.id() != patterns_[i]->dynamism.id();
    patterns_[i] = std::move(covering);
  }
  has_news_ |= has_learned;
  if ((is_first || has_learned) && IsSizedByValues(recording, piece))
    ExchangePatterns(recording, piece, shared);
  if (early_keys_.size() < kMostEarlyKeys && !Has(early_keys_, piece.key.Hex()))
    early_keys_.push_back(piece.key.Hex());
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

// It is time as soon as this process stops repeating the one that has saved the series.
bool Series::IsTimeForSaved(const Piece& piece) const {
  if (!saved_) return false;
  std::string key = piece.key.Hex();
  size_t next = early_keys_.size();
  bool is_next = next < saved_->early_keys.size() && saved_->early_keys[next] == key;
  return settings().is_warming_up || !(is_next || Has(early_keys_, key));
}

void Series::AdoptSaved() {
  std::optional<SavedSeries> saved = std::exchange(saved_, std::nullopt);
  for (size_t i = 0; saved && i < patterns_.size(); ++i) {
    auto wider = std::make_shared<Pattern>(*patterns_[i]);
    wider->dynamism.Add(saved->dynamisms[i]);
    patterns_[i] = std::move(wider);
  }
  // Whatever else this process learns, the disk has no exact programs for its own members.
  if (saved) early_keys_ = std::move(saved->early_keys);
  is_padding_ = true;
  has_news_ = false;
}

// A loop over experts has many series, such as those of its first round, of its last, and of a
// round with one token. They have most of their ops in common, and learn from each other.
void Series::ExchangePatterns(const Recording& recording, const Piece& piece, Shared& shared) {
  constexpr size_t kMostPatternsOfOp = 16;
  std::set<int64_t> sizes = shared.padded_sizes;
  for (const Node& node : piece.nodes) {
    if (node.segment_rows) sizes.insert(*node.segment_rows);
  }
  for (int slot : piece.inputs) {
    const Data& input = *recording.slots[slot];
    if (input.is_sized_by_values && !input.type().shape.empty())
      sizes.insert(input.type().shape[0]);
  }
  for (size_t i = 0; i < patterns_.size(); ++i) {
    const Kernel& kernel = *piece.nodes[i].kernel;
    auto& known = shared.patterns_sized_by_values[Hash(kernel.op).Add(kernel.structure)];
    auto wider = std::make_shared<Pattern>(*patterns_[i]);
    std::erase_if(known, [&](const PatternRef& other) {
      bool fits = Fits(kernel, *other, sizes);
      if (fits) wider->dynamism.Add(other->dynamism);
      return fits;
    });
    if (wider->dynamism.id() != patterns_[i]->dynamism.id()) is_padding_ = has_news_ = true;
    patterns_[i] = wider;
    if (known.size() == kMostPatternsOfOp) known.erase(known.begin());
    if (!wider->dynamism.empty()) known.push_back(wider);
  }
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
