#pragma once

#include <torch/library.h>

namespace torch_tpu::device {

// Returns a library in which to register kernels for a namespace of ops, or with "_" for all. The
// library is never destroyed, because that would unregister the kernels.
inline torch::Library& NewLibrary(const char* ops = "aten",
                                  c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return *new torch::Library(torch::Library::IMPL, ops, key, __FILE__, __LINE__);
}

}  // namespace torch_tpu::device
