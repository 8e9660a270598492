// The host's side of moving an array to or from the chips that share it.
#pragma once

#include "base/sharding.h"

namespace torch_tpu::pjrt {

// Where one chip's shard lies within a row-major array in the host's memory.
class ShardWindow {
 public:
  ShardWindow(const Type& whole, const Sharding& sharding, int64_t chip);

  const Type& type() const { return type_; }
  int64_t byte_offset() const { return byte_offset_; }
  const Dims& byte_strides() const { return byte_strides_; }
  bool is_contiguous() const { return run_bytes_ == type_.bytes(); }

  // Copies a row-major shard to its place in the whole array.
  void Fill(char* whole, const char* shard) const;

 private:
  Type type_;
  int64_t byte_offset_ = 0;
  Dims byte_strides_;
  // The shard is made of contiguous runs, one for each position in its first `outer_rank_`
  // dimensions.
  int64_t run_bytes_;
  int64_t outer_rank_ = 0;
};

}  // namespace torch_tpu::pjrt
