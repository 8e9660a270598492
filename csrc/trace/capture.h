#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

// Turns functions of tensors into StableHLO, by running them on placeholders.
namespace torch_tpu::trace {

using TensorList = std::vector<at::Tensor>;
using TensorFunction = std::function<TensorList(const TensorList&)>;

// Call `Branch` and `Loop` only within a function that is being captured. Their bodies must not
// write to outer tensors.
TensorList Branch(const at::Tensor& condition, const TensorFunction& if_true,
                  const TensorFunction& if_false);
TensorList Loop(const TensorList& initial, const TensorFunction& condition,
                const TensorFunction& body);

// Returns a whole StableHLO module, which has an argument of the type of each example.
std::string Export(const TensorFunction& function, const TensorList& examples,
                   const std::vector<std::string>& names);

}  // namespace torch_tpu::trace
