#pragma once

#include "pjrt/key_value.h"

namespace torch_tpu::distributed {

// On a TPU host, sets libtpu's flags. In a job of several processes, it also sets the variables
// that give each process one chip of the slice, and returns the job's store. Otherwise it returns
// null.
std::unique_ptr<pjrt::KeyValueStore> PrepareLibtpu();

}  // namespace torch_tpu::distributed
