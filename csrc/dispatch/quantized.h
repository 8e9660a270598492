#pragma once

namespace torch_tpu::dispatch {

// The tensors of torch.quantize_per_tensor and its relatives, and the fused observer.
void RegisterQuantizedOps();

}  // namespace torch_tpu::dispatch
