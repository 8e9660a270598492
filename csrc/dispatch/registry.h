// Registers the device's ops with PyTorch's dispatcher, in all the forms that each op has.
#pragma once

#include <map>

#include "trace/overload.h"

namespace torch_tpu::dispatch {

// Registers every row of the tables in lower/ops.
void RegisterLowerings();
void RegisterDecomposition(const std::string& name, trace::Decomposition decomposition);

// `name` is as in the op's row, such as "add.Tensor". For an op of our own, leave out the schema.
const trace::Overload& FindOverload(const std::string& name);

// Returns, for each registered ATen overload, whether it is decomposed.
std::map<std::string, bool> RegisteredOverloads();

}  // namespace torch_tpu::dispatch
