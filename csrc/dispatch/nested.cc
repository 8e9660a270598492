#include "dispatch/nested.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_nested_tensor_size_native.h>
#include <ATen/ops/_nested_tensor_storage_offsets_native.h>
#include <ATen/ops/_nested_tensor_strides_native.h>
#include <ATen/ops/_to_copy_native.h>

#include "device/library.h"
#include "dispatch/fallback.h"
#include "dispatch/op_names.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

// For the ops in these lists, the CPU's kernels only call other ops, and so suit any device.
constexpr const char* kNestedViewsAndCopies =
    "empty_like clone copy_ alias chunk detach narrow select.int split_with_sizes squeeze "
    "squeeze.dim squeeze.dims transpose.int unbind.int unsqueeze values view is_same_size "
    "is_pinned ";
constexpr const char* kUnaryOnBuffer = "abs gelu logical_not neg relu sgn silu tanh";
constexpr const char* kOthersOnBuffer =
    "cos sin sqrt isinf isnan isneginf isposinf add.Tensor add_.Tensor sub.Tensor mul.Tensor "
    "mul_.Tensor mul.Scalar mul_.Scalar div.Tensor div.Scalar eq.Scalar eq.Tensor ge.Scalar "
    "gt.Scalar masked_fill.Scalar fill_.Scalar zero_ ones_like normal_ native_dropout "
    "native_dropout_backward gelu_backward silu_backward threshold_backward linear "
    "linear_backward embedding";

Tensor BufferOf(const Tensor& nested) {
  return at::native::get_nested_tensor_impl(nested)->get_unsafe_storage_as_tensor();
}

Tensor WithBuffer(const Tensor& nested, const Tensor& buffer) {
  const auto* impl = at::native::get_nested_tensor_impl(nested);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      buffer, impl->get_nested_sizes(), impl->get_nested_strides(), impl->get_storage_offsets());
}

Tensor CopyNested(const Tensor& self, std::optional<c10::ScalarType> dtype,
                  std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                  std::optional<bool> pin_memory, bool non_blocking,
                  std::optional<c10::MemoryFormat> format) {
  bool keeps_layout = layout.value_or(c10::kStrided) == c10::kStrided &&
                      format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve;
  if (self.is_contiguous() || !keeps_layout) {
    return at::native::_to_copy_nested(self, dtype, layout, device, pin_memory, non_blocking,
                                       format);
  }
  return WithBuffer(self, BufferOf(self).to(dtype, layout, device, pin_memory, non_blocking,
                                            /*copy=*/true, format));
}

}  // namespace

Tensor MoveNested(const Tensor& nested, c10::Device device) {
  return WithBuffer(nested, BufferOf(nested).to(device));
}

void RegisterNestedOps() {
  BorrowKernels(device::NewLibrary(), "_nested_view_from_buffer", c10::DispatchKey::CPU);
  auto& nested = device::NewLibrary("aten", c10::DispatchKey::NestedTensorPrivateUse1);
  BorrowKernels(nested, kNestedViewsAndCopies + WithInPlaceForms(kUnaryOnBuffer) + kOthersOnBuffer,
                c10::DispatchKey::NestedTensorCPU);
  nested.impl("_to_copy", CopyNested);
  // Autograd asks for these in a place where an exception would end the process.
  nested.impl("_nested_tensor_size", at::native::_nested_tensor_size);
  nested.impl("_nested_tensor_strides", at::native::_nested_tensor_strides);
  nested.impl("_nested_tensor_storage_offsets", at::native::_nested_tensor_storage_offsets);
}

}  // namespace torch_tpu::dispatch
