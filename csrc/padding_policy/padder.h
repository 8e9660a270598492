#pragma once

#include "padding_policy/series.h"
#include "padding_policy/variant.h"

namespace torch_tpu::graph {

// Rewrites recordings whose shapes keep changing, so that all those whose extents fall in the same
// buckets are one program. Ops are recorded with exact shapes, and know nothing of this.
class Padder {
 public:
  explicit Padder(int device) : scalars_(device) {}

  // Whether the recording cannot run as it is.
  static bool IsNeeded(const Recording& recording);

  // Call on a miss. Returns a hash of the buckets, or null if it has left the recording alone.
  std::optional<Hash> Pad(Recording& recording, const Piece& whole);
  // For a padded node that cannot run: has it compute on exact shapes, as `exact` did, while its
  // operands and results keep their paddings.
  void Unpad(Recording& recording, Node& node, const Node& exact);

 private:
  // Null if nothing should be padded that is not yet.
  const Series* SeriesOf(const Recording& recording, const Piece& whole);
  void PadNode(Recording& recording, Node& node, const padding::Dynamism& dynamism);
  const Variant& VariantOf(const Kernel& kernel, const padding::Dynamism& dynamism,
                           const std::vector<PaddingRef>& paddings);

  RuntimeScalars scalars_;
  Lru<Series> series_{256};
  Series::Comparisons comparisons_{4096};
  FunctionLru<Variant> variants_;
};

// Counts and warns that an op ran with exact shapes, because its padded form failed.
void ReportPaddingFailure(const std::string& cause);

}  // namespace torch_tpu::graph
