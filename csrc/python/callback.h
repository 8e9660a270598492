#pragma once

#include <pybind11/pytypes.h>

#include "trace/capture.h"
#include "trace/overload.h"

namespace torch_tpu::python {

// Lets C++ call a Python function on placeholders, from any thread. Destroy the returned functions
// with the GIL held.
trace::Decomposition AsDecomposition(pybind11::function function);
trace::TensorFunction AsTensorFunction(pybind11::function function);

}  // namespace torch_tpu::python
