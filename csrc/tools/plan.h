#pragma once

#include "tools/planner.h"

// Switches all devices between running and planning.
namespace torch_tpu::device {

// Returns a planner for each device. Existing tensors take part with their shapes.
std::vector<std::shared_ptr<graph::Planner>> BeginPlan(const std::string& chip,
                                                       int64_t capacity_bytes);
// Gives those tensors back their values. The ones that were made since have none.
void EndPlan();

bool IsPlanning();
// Null outside a plan. The device's tape must not be locked.
std::shared_ptr<graph::Planner> PlannerOf(int device);

}  // namespace torch_tpu::device
