#pragma once

#include <ATen/core/Tensor.h>

// Copies to, from and between devices, and reading a number.
namespace torch_tpu::device {

void RegisterCopies();

// Waits for these storages of the device, and raises what reading them would raise.
void RequireIntact(const std::vector<c10::Storage>& storages);

// If the tensor's storage was uploaded as plain bytes, stores it anew in the tensor's dtype, so
// that programs need not reassemble it at every use. The tape must be locked.
void Retype(const at::Tensor& tensor);

}  // namespace torch_tpu::device
