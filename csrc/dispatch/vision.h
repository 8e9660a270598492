#pragma once

namespace torch_tpu::dispatch {

// Kernels for torchvision's own ops. They take effect if torchvision defines those ops.
void RegisterVisionOps();

}  // namespace torch_tpu::dispatch
