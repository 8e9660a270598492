#pragma once

#include <span>
#include <unordered_map>

#include "padding_policy/series.h"

namespace torch_tpu::padding_policy {

// Names the series of one recording's pieces. Equal pieces share a series. Pieces that differ only
// in their shapes do not, because they are different parts of the model. The exceptions are the
// rounds of a loop: one that runs the same weights again, as for each token of a text, or one whose
// sizes follow from values, as over the experts that got tokens.
class SeriesKeys {
 public:
  SeriesKeys(const Recording& recording, std::span<const Piece> pieces)
      : recording_(recording), pieces_(pieces) {}

  // Call it for the elements of `pieces`, in their order.
  Hash Of(const Piece& piece);

 private:
  struct Name {
    Hash structure;
    // Tells apart the parts of a model that have this structure.
    int part;

    bool operator==(const Name&) const = default;
  };

  int PartOf(const Piece& piece, const Hash& structure);
  // A piece of a loop that reads no weights is known by the piece before it. `a` is the earlier
  // one.
  bool FollowSamePart(const Piece& a, const Piece& b) const;

  const Recording& recording_;
  std::span<const Piece> pieces_;
  // By a piece's key, and by structure.
  std::unordered_map<Hash, Name, Hash::Bucket> names_;
  std::unordered_map<Hash, int, Hash::Bucket> part_counts_;
};

}  // namespace torch_tpu::padding_policy
