#pragma once

#include <torch/library.h>

#include "trace/overload.h"

namespace torch_tpu::dispatch {

// Returns the function that PyTorch's dispatcher calls for an overload, which must outlive it.
torch::CppFunction EntryFor(const trace::Overload& overload);

}  // namespace torch_tpu::dispatch
