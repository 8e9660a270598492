// Switches all devices between running and planning.
#pragma once

#include "tools/planner.h"

namespace torch_tpu::tools {

// Returns a planner for each device. The tensors that exist already take part, with fake buffers.
std::vector<std::shared_ptr<Planner>> BeginPlan(const std::string& chip, int64_t capacity_bytes);
// Gives those tensors back their values. Tensors that were made within the plan have none.
void EndPlan();

}  // namespace torch_tpu::tools
