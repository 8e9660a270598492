#pragma once

#include "base/lru.h"
#include "execute/program.h"
#include "tape/liveness.h"
#include "tape/scalars.h"

namespace torch_tpu::execute {

// A program runs on after one of its checks has failed. So each update in place that follows from a
// check on the device gets a gate, with which it keeps the old value if that check fails.
class Gates {
 public:
  explicit Gates(RuntimeScalars& scalars) : scalars_(scalars) {}

  // Returns, by slot, whether the slot is the result of a gated update.
  std::vector<bool> Add(Recording& recording, const Liveness& liveness);

 private:
  // `results` are the indices of the node's results to gate.
  void GateNode(Recording& recording, Node& node, const Dims& results);

  RuntimeScalars& scalars_;
  FunctionLru<KernelRef> kernels_;
};

}  // namespace torch_tpu::execute
