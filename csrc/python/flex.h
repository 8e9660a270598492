#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu::python {

// Defines the functions behind `flex_attention`.
void DefineFlex(pybind11::module_& module);

}  // namespace torch_tpu::python
