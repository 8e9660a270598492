#include "dispatch/phase.h"

#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/engine.h>

#include "device/state.h"
#include "dispatch/sharding.h"

namespace torch_tpu::dispatch {

using tape::Phase;

Phase EnterPhase(c10::DeviceIndex device) {
  int task = torch::autograd::get_current_graph_task_id();
  if (task < 0) {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    return IsInOptimizerStep() ? Phase::kOptimizer : Phase::kOther;
  }
  thread_local std::pair<int, c10::DeviceIndex> arranged(-1, -1);
  if (arranged != std::pair(task, device)) {
    arranged = {task, device};
    if (IsOnMesh()) SplitGradientsLikeParameters();
    auto end = [device, thread = tape::CurrentThread()] {
      device::DeviceState::Lock(device)->EndPhase(tape::CutReason::kBackwardEnds, thread);
    };
    // DDP and FSDP finish their collectives in callbacks of their own, so ours has to come last.
    torch::autograd::Engine& engine = torch::autograd::Engine::get_default_engine();
    engine.queue_callback([&engine, end] { engine.queue_callback(end); });
  }
  return c10::GradMode::is_enabled() ? Phase::kRecomputation : Phase::kBackward;
}

bool& IsInOptimizerStep() {
  thread_local bool is_in_step = false;
  return is_in_step;
}

}  // namespace torch_tpu::dispatch
