#pragma once

#include "pjrt/key_value.h"

namespace torch_tpu::distributed {

// Under torchrun on TPU hosts: sets those of libtpu's variables that the user has not, so that each
// process gets one chip of the slice, and returns torchrun's store. Otherwise returns null.
std::unique_ptr<pjrt::KeyValueStore> PrepareLibtpu();

}  // namespace torch_tpu::distributed
