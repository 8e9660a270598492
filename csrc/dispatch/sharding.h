#pragma once

#include <ATen/core/Tensor.h>

#include "base/sharding.h"

// What PyTorch's tensors have to do with a mesh.
namespace torch_tpu::dispatch {

// Returns the sharding of the tensor's own dimensions. It runs the ops that compute the tensor.
Sharding ShardingOf(const at::Tensor& tensor);

// Returns a contiguous copy with this sharding, which the copy keeps through updates in place.
at::Tensor Shard(const at::Tensor& tensor, const Dims& dims);

// Whether the op that is being called on this operand belongs to a forward pass of training.
bool IsTrainedOn(const at::Tensor& operand);

// Has the running backward pass split each gradient as its parameter is split.
void SplitGradientsLikeParameters();

void RegisterShardingOps();

}  // namespace torch_tpu::dispatch
