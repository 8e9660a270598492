#pragma once

namespace torch_tpu::dispatch {

// Provides `torch.accelerator.Graph`.
void RegisterGraph();

}  // namespace torch_tpu::dispatch
