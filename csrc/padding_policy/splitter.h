#pragma once

#include <vector>

#include "base/lru.h"
#include "tape/recording.h"

namespace torch_tpu::graph {

// Finds recordings that keep missing the cache because a few of their ops change in a way that
// padding does not cover, and cuts around those ops so that the rest compiles once.
class Splitter {
 public:
  // Call on a miss. Returns the end of each piece: just one if the recording should stay whole.
  // A change of `buckets` is expected to need a new program.
  std::vector<int> Split(const Recording& recording, const Hash& buckets);

 private:
  // The latest of a series of recordings that differ in few ops.
  struct Series {
    std::vector<KernelRef> kernels;
    std::vector<bool> moving;
    int changes = 0;
  };

  // By the buckets and the names of the ops.
  Lru<std::vector<Series>> series_{64};
};

}  // namespace torch_tpu::graph
