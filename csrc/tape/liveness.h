#pragma once

#include "tape/recording.h"

namespace torch_tpu::graph {

// For how long each slot of a recording is needed. Tensors that die after the cut change nothing,
// so a recording gives the same programs whenever it is launched.
class Liveness {
 public:
  explicit Liveness(const Recording& recording);

  // Call it after nodes have been replaced.
  void Update(const Recording& recording);
  // Makes the slot outlast the recording.
  void Keep(int slot);

  // Whether a tensor has this value, or would get it back if later updates in place failed.
  bool IsWanted(int slot) const { return is_wanted_[slot]; }
  // Whether a node from this one on, or a tensor, needs the slot.
  bool IsNeededFrom(int slot, int node) const { return last_use_[slot] >= node; }

 private:
  int node_count_;
  std::vector<bool> outlasts_;
  std::vector<bool> is_wanted_;
  std::vector<int> last_use_;
};

}  // namespace torch_tpu::graph
