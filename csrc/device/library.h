#pragma once

#include <torch/library.h>

namespace torch_tpu::device {

// Where to register kernels for a namespace of ops, or with "_" for all. It is never destroyed,
// which would take them away again.
inline torch::Library& NewLibrary(const char* ops = "aten",
                                  c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return *new torch::Library(torch::Library::IMPL, ops, key, __FILE__, __LINE__);
}

}  // namespace torch_tpu::device
