#pragma once

#include <torch/library.h>

#include "trace/overload.h"

namespace torch_tpu::device {

// What PyTorch's dispatcher calls for an overload, which must outlive it.
torch::CppFunction EntryFor(const Overload& overload);

}  // namespace torch_tpu::device
