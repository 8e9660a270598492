#pragma once

#include "graph/series.h"

namespace torch_tpu::graph {

// Rewrites recordings whose shapes keep changing, so that all those whose extents fall in the same
// buckets are one program. Ops are recorded with exact shapes, and know nothing of this.
class Padder {
 public:
  explicit Padder(int device) : device_(device), numbers_(device) {}

  // Whether the recording cannot run as it is.
  static bool IsNeeded(const Recording& recording);

  // Call on a miss. Returns a hash of the buckets, or null if it has left the recording alone.
  std::optional<Hash> Pad(Recording& recording, const Piece& whole);

 private:
  // A kernel for buffers that may be padded.
  struct Variant {
    // An operand of the exact kernel, or else a number.
    struct Source {
      int operand;
      DataRef number;
    };

    KernelRef kernel;
    std::vector<Source> sources;
    std::vector<PaddingRef> paddings;
  };

  // Null if nothing should be padded that is not yet.
  const Series* SeriesOf(const Recording& recording, const Piece& whole);
  const Variant& VariantOf(const Kernel& kernel, const bucket::Motion& motion,
                           const std::vector<PaddingRef>& paddings);
  Variant Build(const Kernel& kernel, const bucket::Motion& motion,
                const std::vector<PaddingRef>& paddings);

  int device_;
  Numbers numbers_;
  Lru<Series> series_{256};
  Series::Comparisons comparisons_{4096};
  Lru<Variant> variants_{16384};
};

}  // namespace torch_tpu::graph
