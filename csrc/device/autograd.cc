#include "device/autograd.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include "device/runtime.h"
#include "graph/tape.h"

namespace torch_tpu::device {
namespace {

using torch::autograd::Engine;

struct EngineThreads : Engine {
  static bool ServeEveryDevice() {
    Engine& engine = get_default_engine();
    engine.initialize_device_threads_pool();
    return std::ssize(engine.*&EngineThreads::device_ready_queues_) >= DeviceCount();
  }
};

}  // namespace

void PrepareBackwardOnThisThread() {
  static const bool has_threads = EngineThreads::ServeEveryDevice();
  if (!has_threads) c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

bool CutWhenBackwardEnds(c10::DeviceIndex device) {
  int task = torch::autograd::get_current_graph_task_id();
  if (task < 0) return false;
  thread_local std::pair<int, c10::DeviceIndex> arranged(-1, -1);
  if (arranged != std::pair(task, device)) {
    arranged = {task, device};
    Engine::get_default_engine().queue_callback([device] { graph::Tape::Lock(device)->Cut(); });
  }
  return true;
}

}  // namespace torch_tpu::device
