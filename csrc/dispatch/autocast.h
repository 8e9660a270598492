#pragma once

namespace torch_tpu::device {

// Gives torch.autocast("tpu") the casting rules of CUDA.
void RegisterAutocast();

}  // namespace torch_tpu::device
