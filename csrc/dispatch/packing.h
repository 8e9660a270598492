// Packs and unpacks sequences with one gather. PyTorch's own kernels copy a slice for each length
// or time step, so every batch would compile.
#pragma once

namespace torch_tpu::dispatch {

void RegisterPacking();

}  // namespace torch_tpu::dispatch
