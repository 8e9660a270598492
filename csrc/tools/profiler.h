#pragma once

namespace torch_tpu::device {

// Gives `torch.profiler` a row for each device, with its executions.
void RegisterProfiler();

}  // namespace torch_tpu::device
