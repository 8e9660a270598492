#pragma once

#include <ATen/core/Tensor.h>

namespace torch_tpu::dispatch {

inline bool HasTangent(const at::Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }

// Whether torch.func or forward-mode differentiation is at work on any of the tensors. They know
// PyTorch's ordinary ops, but not the fused ones.
inline bool AreTransformed(at::TensorList tensors) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return std::ranges::any_of(tensors, [&](const at::Tensor& tensor) {
    return tensor.key_set().has_any(kWrappers) || HasTangent(tensor);
  });
}

// Registers what forward-mode differentiation needs beyond the ordinary ops.
void RegisterForwardDerivatives();

}  // namespace torch_tpu::dispatch
