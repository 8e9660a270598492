#pragma once

#include <vector>

#include "base/lru.h"
#include "padding/dynamism.h"
#include "tape/liveness.h"
#include "tape/piece.h"

namespace torch_tpu::padding_policy {

using namespace tape;  // NOLINT(google-build-using-namespace)

// The first kernel seen at one place of a series, and how later ones have differed from it.
struct Pattern {
  KernelRef first;
  padding::Dynamism dynamism;
};
using PatternRef = std::shared_ptr<const Pattern>;

// A series is a set of pieces that differ only in extents, positions and constants. It learns
// which of those change, and decides when padding is worth it.
class Series {
 public:
  // Maps a pattern and a kernel to the pattern that covers both. Layers share their kernels, so
  // this saves most comparisons.
  using Comparisons = Lru<PatternRef>;

  static Hash KeyOf(const Piece& piece);

  // Returns whether to pad this piece.
  bool Add(const Recording& recording, const Liveness& liveness, const Piece& piece,
           Comparisons& comparisons);
  // Whether `Add` is sure to return false.
  bool StaysExact(const Piece& piece) const;

  bool is_empty() const { return patterns_.empty(); }
  std::shared_ptr<const padding::Dynamism> DynamismAt(size_t node) const {
    return {patterns_[node], &patterns_[node]->dynamism};
  }

 private:
  size_t Threshold(const Recording& recording, const Liveness& liveness, const Piece& piece) const;
  bool HasSettledOn(const Hash& key);

  std::vector<PatternRef> patterns_;
  // The keys of the distinct members, until padding starts.
  std::vector<Hash> members_;
  bool is_padding_ = false;

  // The distinct keys since the last review, and the keys that a review has found to be fixed.
  std::vector<Hash> recent_;
  std::vector<Hash> settled_;
  int64_t runs_ = 0;
  int64_t runs_per_review_ = 128;
};

}  // namespace torch_tpu::padding_policy
