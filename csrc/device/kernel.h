#pragma once

#include <torch/library.h>

#include "device/overload.h"

namespace torch_tpu::device {

// What PyTorch's dispatcher calls for an overload, which must outlive it.
torch::CppFunction KernelFor(const Overload& overload);

}  // namespace torch_tpu::device
