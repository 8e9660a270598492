#pragma once

#include "pjrt/key_value.h"

namespace torch_tpu::distributed {

// Under torchrun on TPU hosts, sets libtpu's environment variables so that each process gets one
// chip of the slice, and returns torchrun's store. Variables that the user has set are kept.
// Returns null anywhere else.
std::unique_ptr<pjrt::KeyValueStore> PrepareLibtpu();

}  // namespace torch_tpu::distributed
