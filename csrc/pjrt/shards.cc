#include "pjrt/shards.h"

#include <algorithm>

namespace torch_tpu::pjrt {

ShardWindow::ShardWindow(const Type& whole, const Sharding& sharding, int64_t chip)
    : type_(sharding.ShardType(whole)),
      byte_strides_(whole.shape.size()),
      run_bytes_(type_.bytes()) {
  Dims start = sharding.ShardStart(whole.shape, chip);
  auto stride = static_cast<int64_t>(c10::elementSize(whole.dtype));
  bool has_found_run = false;
  for (int64_t dim = std::ssize(whole.shape) - 1; dim >= 0; --dim) {
    byte_strides_[dim] = stride;
    byte_offset_ += start[dim] * stride;
    if (type_.shape[dim] < whole.shape[dim] && !std::exchange(has_found_run, true)) {
      run_bytes_ = type_.shape[dim] * stride;
      outer_rank_ = dim;
    }
    stride *= whole.shape[dim];
  }
}

void ShardWindow::Fill(char* whole, const char* shard) const {
  for (int64_t run = 0; run * run_bytes_ < type_.bytes(); ++run) {
    int64_t offset = byte_offset_;
    for (int64_t dim = outer_rank_ - 1, rest = run; dim >= 0; rest /= type_.shape[dim--]) {
      offset += rest % type_.shape[dim] * byte_strides_[dim];
    }
    std::copy_n(shard + run * run_bytes_, run_bytes_, whole + offset);
  }
}

}  // namespace torch_tpu::pjrt
