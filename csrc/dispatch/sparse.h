#pragma once

namespace torch_tpu::dispatch {

// A sparse tensor is PyTorch's own, and holds its indices and values as dense tensors of ours.
void RegisterSparseOps();

}  // namespace torch_tpu::dispatch
