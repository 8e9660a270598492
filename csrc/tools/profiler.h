#pragma once

namespace torch_tpu::tools {

// Gives `torch.profiler` a row for each device, with its executions.
void RegisterProfiler();

}  // namespace torch_tpu::tools
