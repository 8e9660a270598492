#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu::python {

// Binds what Python tells the devices: the parts of a step, changes of settings, and the exit.
void DefineControl(pybind11::module_& module);

}  // namespace torch_tpu::python
