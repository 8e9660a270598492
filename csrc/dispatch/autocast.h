#pragma once

namespace torch_tpu::dispatch {

// Gives torch.autocast("tpu") the casting rules of CUDA.
void RegisterAutocast();

}  // namespace torch_tpu::dispatch
