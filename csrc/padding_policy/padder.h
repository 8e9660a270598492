#pragma once

#include "padding/bucket_table.h"
#include "padding_policy/series.h"
#include "padding_policy/variant.h"

namespace torch_tpu::padding_policy {

// For each node of a recording: its dynamic dimensions and its varying constants.
using Dynamisms = std::vector<std::shared_ptr<const padding::Dynamism>>;

// How to pad one recording. It is empty if the recording stays exact.
struct Choice {
  bool empty() const { return dynamisms.empty(); }
  padding::BucketOf BucketsAt(size_t node) const {
    return [this, node](int64_t size) { return table.BucketOf(*extents[node], size); };
  }

  Dynamisms dynamisms;
  std::vector<padding::ExtentsRef> extents;
  padding::BucketTable table;
};

// Rewrites recordings whose shapes keep changing, so that all those whose extents fall in the same
// buckets are one program. Ops are recorded with exact shapes, and know nothing of this.
class Padder {
 public:
  Padder(RuntimeScalars& scalars, Uploader upload)
      : scalars_(scalars), upload_(std::move(upload)) {}

  // Whether the recording cannot run as it is, because it reads padded arrays.
  static bool IsNeeded(const Recording& recording);

  // Call it when a piece has no program.
  Choice Choose(const Recording& recording, const Liveness& liveness,
                const std::vector<Piece>& pieces);
  // Whether `Choose` is sure to return nothing. Unlike `Choose`, it learns nothing.
  bool StaysExact(const Recording& recording, const std::vector<Piece>& pieces);
  // Rewrites every node, and returns a hash of the buckets.
  Hash Pad(Recording& recording, const Choice& choice);
  // For a padded node that cannot run: has it compute on exact shapes, as `exact` did, while its
  // operands and results keep their paddings.
  void Unpad(Recording& recording, Node& node, const Node& exact);

  // Uploads a copy of `data` with this padding. Returns null if the host does not know the array.
  DataRef RepadFromHost(Data& data, const PaddingRef& padding);
  // Returns such a copy that has yet to be computed, and adds the op that computes it to `ops`.
  DataRef RepadOnDevice(const DataRef& data, const PaddingRef& padding, Recording& ops);

 private:
  // Adds each piece to its series. Returns nothing if no series wants its shapes to be dynamic.
  Dynamisms Learn(const Recording& recording, const Liveness& liveness,
                  const std::vector<Piece>& pieces);
  const padding::ExtentsRef& ExtentsOf(const Kernel& kernel, const padding::Dynamism& dynamism);
  void PadNode(Recording& recording, const Choice& choice, size_t index);
  const Variant& VariantOf(const Kernel& kernel, const Choice& choice, size_t index,
                           const std::vector<PaddingRef>& paddings);

  RuntimeScalars& scalars_;
  Uploader upload_;
  Lru<Series> series_{1024};
  Series::Shared shared_by_series_;
  Lru<padding::ExtentsRef> extents_{4096};
  FunctionLru<Variant> variants_;
};

// Counts and warns that an op ran with exact shapes, because its padded form failed.
void ReportPaddingFailure(const std::string& cause);

}  // namespace torch_tpu::padding_policy
