#pragma once

#include <vector>

#include "base/lru.h"
#include "padding/dynamism.h"
#include "padding_policy/saved_series.h"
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

// Whether the piece reads or writes an array whose size follows from values.
bool IsSizedByValues(const Recording& recording, const Piece& piece);

// A series is a set of pieces that differ only in extents, positions and constants. It learns
// which of those change, and decides when padding is worth it.
class Series {
 public:
  // Maps a pattern and a kernel to the pattern that covers both. Layers share their kernels, so
  // this saves most comparisons.
  using Comparisons = Lru<PatternRef>;

  // What all series of a device share.
  struct Shared {
    Comparisons comparisons{4096};
    // The sizes of the dynamic dimensions in the latest recording that was padded.
    std::set<int64_t> padded_sizes;
    // By op and structure: the latest patterns of the pieces that are sized by values.
    Lru<std::vector<PatternRef>> patterns_sized_by_values{1024};
  };

  static Hash KeyOf(const Piece& piece);

  Series() = default;
  // Looks for what earlier processes have learned, too. It does not add the piece.
  Series(const Hash& key, const Piece& first);

  // Returns whether to pad this piece.
  bool Add(const Recording& recording, const Liveness& liveness, const Piece& piece,
           Shared& shared);
  // Call it for each piece that is padded. It writes to the disk cache if there is any news.
  void Save(const Piece& piece);
  // Whether `Add` is sure to return false.
  bool StaysExact(const Piece& piece) const;

  bool is_empty() const { return patterns_.empty(); }
  std::shared_ptr<const padding::Dynamism> DynamismAt(size_t node) const {
    return {patterns_[node], &patterns_[node]->dynamism};
  }

 private:
  bool IsTimeForSaved(const Piece& piece) const;
  void AdoptSaved();
  void ExchangePatterns(const Recording& recording, const Piece& piece, Shared& shared);
  size_t Threshold(const Recording& recording, const Liveness& liveness, const Piece& piece,
                   const std::set<int64_t>& padded_sizes) const;
  bool HasSettledOn(const Hash& key);

  Hash key_;
  std::vector<PatternRef> patterns_;
  // The keys of the distinct members, until padding starts.
  std::vector<Hash> members_;
  bool is_padding_ = false;
  // A warm-up has declared that the shapes change, so padding never stops.
  bool is_declared_ = false;

  // What the disk had, until the patterns take it in.
  std::optional<SavedSeries> saved_;
  // The distinct keys of the first members, in hexadecimal.
  std::vector<std::string> early_keys_;
  bool has_news_ = false;

  // The distinct keys since the last review, and the keys that a review has found to be fixed.
  std::vector<Hash> recent_;
  std::vector<Hash> settled_;
  int64_t runs_ = 0;
  int64_t runs_per_review_ = 128;
};

}  // namespace torch_tpu::padding_policy
