#pragma once

#include <vector>

#include "base/lru.h"
#include "graph/recording.h"

namespace torch_tpu::graph {

// Finds recordings that keep missing the cache because a few of their ops change shape, as when a
// language model's cache grows, and cuts around those ops so that the rest compiles once.
class Splitter {
 public:
  // Call on a miss. Returns the end of each piece: just one if the recording should stay whole.
  std::vector<int> Split(const Recording& recording);

 private:
  // The latest of a series of recordings that differ in few ops.
  struct Series {
    std::vector<KernelRef> kernels;
    std::vector<bool> moving;
    int changes = 0;
  };

  // By the names of the ops alone.
  Lru<std::vector<Series>> series_{64};
};

}  // namespace torch_tpu::graph
