#pragma once

#include <vector>

#include "base/lru.h"
#include "execute/program.h"
#include "padding/dynamism.h"

namespace torch_tpu::graph {

// The first kernel seen at one place of a series, and how later ones have differed from it.
struct Pattern {
  KernelRef first;
  padding::Dynamism dynamism;
};
using PatternRef = std::shared_ptr<const Pattern>;

// Recordings that differ only in extents, positions and constants. It learns which of those
// move, and decides when they are worth padding.
class Series {
 public:
  // By a pattern and a kernel, the pattern that covers both. Layers share their kernels, so
  // this saves comparing most of them.
  using Comparisons = Lru<PatternRef>;

  static Hash KeyOf(const Piece& whole);

  // Returns whether to pad this one.
  bool Add(const Recording& recording, const Piece& whole, Comparisons& comparisons);

  const padding::Dynamism& DynamismAt(size_t node) const { return patterns_[node]->dynamism; }

 private:
  size_t Patience(const Recording& recording) const;
  bool HasSettledOn(const Hash& key);

  std::vector<PatternRef> patterns_;
  // The keys of the distinct members, until padding starts.
  std::vector<Hash> members_;
  bool is_padding_ = false;

  std::vector<Hash> recent_;
  std::vector<Hash> settled_;
  int64_t runs_ = 0;
  int64_t runs_per_review_ = 128;
};

}  // namespace torch_tpu::graph
