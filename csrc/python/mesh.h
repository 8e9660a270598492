#pragma once

#include <pybind11/pybind11.h>

namespace torch_tpu::python {

// Defines the functions behind `torch.tpu.set_mesh`, `sharding` and `shard`.
void DefineMesh(pybind11::module_& module);

}  // namespace torch_tpu::python
