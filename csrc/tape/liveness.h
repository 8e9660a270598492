#pragma once

#include "tape/recording.h"

namespace torch_tpu::tape {

// Says for how long each slot of a recording is needed. An array is live if anything refers to it
// apart from its slot: a tensor's storage, another recording or a transfer.
class Liveness {
 public:
  // Create it at the cut. It fixes which results are live then, so that a recording gives the same
  // programs however late it is launched.
  explicit Liveness(const Recording& recording);

  // Call it once the recordings that this one reads from are gone, and before any method below.
  void Start(const Recording& recording);
  // Call it after nodes have been replaced.
  void Update(const Recording& recording);
  // Makes the slot outlast the recording.
  void Keep(int slot);

  bool Outlasts(int slot) const { return outlasts_[slot]; }
  // Whether a tensor has this value, or would get it back if later updates in place failed.
  bool IsWanted(int slot) const { return is_wanted_[slot]; }
  // Whether the slot outlasts the recording, or a node from this one on needs it.
  bool IsNeededFrom(int slot, int node) const { return last_use_[slot] >= node; }

 private:
  int node_count_;
  std::vector<bool> outlasts_;
  std::vector<bool> is_wanted_;
  std::vector<int> last_use_;
};

}  // namespace torch_tpu::tape
