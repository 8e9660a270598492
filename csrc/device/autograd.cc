#include "device/autograd.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include "graph/tape.h"

namespace torch_tpu::device {

bool PrepareAutograd(c10::DeviceIndex device) {
  int task = torch::autograd::get_current_graph_task_id();
  if (task < 0) {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    return false;
  }
  thread_local std::pair<int, c10::DeviceIndex> arranged(-1, -1);
  if (arranged != std::pair(task, device)) {
    arranged = {task, device};
    torch::autograd::Engine::get_default_engine().queue_callback(
        [device] { graph::Tape::Lock(device)->Cut("a backward pass ends"); });
  }
  return true;
}

}  // namespace torch_tpu::device
