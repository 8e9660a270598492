#pragma once

#include <ATen/core/Tensor.h>

#include "device/allocator.h"

// Tensors on the device are plain TensorImpls with real strides, and views are PyTorch's own.
namespace torch_tpu::device {

inline bool IsTpu(const at::Tensor& tensor) { return tensor.is_privateuseone(); }
inline Storage& StateOf(const at::Tensor& tensor) { return StateOf(tensor.storage()); }

at::Tensor NewTensor(c10::DeviceIndex device, DType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides);
// Returns a tensor on `storage` with the dtype, sizes, strides and offset of `like`.
at::Tensor SameView(const at::Tensor& like, c10::Storage storage);

// XLA has no complex32, so such elements are kept as bits. Only copies can use them.
inline DType StoredDType(DType dtype) {
  return dtype == DType::ComplexHalf ? DType::UInt32 : dtype;
}

// Whether each byte of the storage is in the tensor exactly once.
bool FillsStorage(const at::Tensor& tensor);
// Strides without gaps or overlaps, in the tensor's order of dimensions.
Dims DenseStrides(const at::Tensor& tensor);
Dims ContiguousStrides(c10::IntArrayRef sizes);

// Gives an out= argument the shape of its result, as PyTorch's own kernels do.
void ResizeOutput(const at::Tensor& out, c10::IntArrayRef sizes, c10::IntArrayRef strides);

void RegisterTensorOps();

}  // namespace torch_tpu::device
