#pragma once

#include <cstdint>

namespace torch_tpu {

struct MemoryInfo {
  int64_t free;
  int64_t total;
};

// The memory that this process may use: the machine's, or less under a limit from `ulimit` or from
// a container.
MemoryInfo HostMemory();

}  // namespace torch_tpu
