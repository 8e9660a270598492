// Moves tensors between the host and a device, and between devices.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_tpu::dispatch {

// Whether a copy between the two tensors moves their elements byte for byte.
bool HaveSameBytes(const at::Tensor& a, const at::Tensor& b);

// Returns a CPU tensor with the source's geometry, on a copy of its storage.
at::Tensor Download(const at::Tensor& source);

// As on CUDA, `non_blocking` has an effect on the host's side only for pinned memory.
void CopyToHost(const at::Tensor& self, const at::Tensor& source, bool non_blocking);
// `self` must fill its storage.
void Upload(const at::Tensor& self, const at::Tensor& source, bool non_blocking);
// Returns a copy of `source` on the device of `like`.
at::Tensor Fetch(const at::Tensor& source, const at::Tensor& like, bool non_blocking);

// Waits for these storages of the device, and raises what reading them would raise.
void RequireIntact(const std::vector<c10::Storage>& storages);

// A storage that was uploaded as plain bytes is stored anew in the dtype of the tensor that uses
// it, so that programs need not reassemble it at every use. Ask with the device's lock held, and
// retype without it.
bool NeedsRetyping(const at::Tensor& tensor);
void Retype(const at::Tensor& tensor);

}  // namespace torch_tpu::dispatch
