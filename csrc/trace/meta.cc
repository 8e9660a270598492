#include "trace/meta.h"

#include <ATen/core/Tensor.h>

#include <unordered_map>

// Made by cmake/StructuredOps.cmake from PyTorch's headers.
#include "structured_ops.h"

namespace torch_tpu::trace {

const c10::KernelFunction* FindMeta(const c10::OperatorName& name) {
#define TPU_META(op, function)                          \
  {{at::_ops::op::name, at::_ops::op::overload_name},   \
   c10::KernelFunction::makeFromUnboxedRuntimeFunction( \
       static_cast<at::_ops::op::schema*>(at::meta::function))},

  static const auto& functions =
      *new std::unordered_map<c10::OperatorName, c10::KernelFunction>{TPU_STRUCTURED_OPS(TPU_META)};
#undef TPU_META

  auto found = functions.find(name);
  return found == functions.end() ? nullptr : &found->second;
}

}  // namespace torch_tpu::trace
