// The op behind `torch.tpu.shard`.

#include "hlo/shardy.h"
#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// `dims` has the dimension that each sub-axis of the mesh splits, or -1.
Value Shard(const Value& x, const Dims& dims) {
  if (!IsOnMesh() || Context::Current()->is_exporting) return x;
  return Constrain(x, Sharding::Of(dims).FittedTo(x.shape()));
}

const Table kOps = {
    {"shard(Tensor self, int[] dims) -> Tensor", kStorable, Shard},
};

}  // namespace
}  // namespace torch_tpu::lower
