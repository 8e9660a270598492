#pragma once

#include <vector>

#include "base/lru.h"
#include "tape/recording.h"

namespace torch_tpu::padding_policy {

using namespace tape;  // NOLINT(google-build-using-namespace)

// Finds recordings that keep missing the cache because a few of their ops change in a way that
// padding does not cover, and divides them around those ops so that the rest compiles once.
class Splitter {
 public:
  // Call it when the recording has no program. Returns the end of each piece: just one if the
  // recording should stay whole. A change of `buckets` is expected to need a new program.
  std::vector<int> Split(const Recording& recording, const Hash& buckets);

 private:
  // Follows recordings that differ in few ops. It has the kernels of the latest one.
  struct Track {
    std::vector<KernelRef> kernels;
    std::vector<bool> changing;
    int changes = 0;
  };

  // The key is a hash of the buckets and of the names of the ops.
  Lru<std::vector<Track>> tracks_{64};
};

}  // namespace torch_tpu::padding_policy
