#pragma once

#include <pybind11/pytypes.h>

#include "device/overload.h"

namespace torch_tpu::python {

// Lets C++ call a Python function with an op's arguments, from any thread.
device::Decomposition AsDecomposition(pybind11::function function);

}  // namespace torch_tpu::python
