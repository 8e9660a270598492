#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu::python {

// The bindings behind planning, explaining, tracing and the command line.
void DefineTools(pybind11::module_& module);

}  // namespace torch_tpu::python
