#include "device/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>

#include "device/library.h"
#include "device/runtime.h"
#include "hlo/syntax.h"

namespace torch_tpu::device {
namespace {

at::Tensor OnStorage(c10::Storage storage, caffe2::TypeMeta dtype) {
  c10::DispatchKeySet keys(storage.device_type() == kTpu ? c10::DispatchKey::PrivateUse1
                                                         : c10::DispatchKey::CPU);
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
}

// In deterministic mode, memory that nothing has written holds NaN or the greatest integer.
bool MarksNewMemory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<DType> dtype, std::optional<c10::Layout> /*layout*/,
                        std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  DType element = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(hlo::syntax::IsSupported(StoredDType(element)),
                   "the tpu device does not support the dtype ", element);
  bool has_index = device && device->has_index();
  at::Tensor tensor =
      NewTensor(has_index ? device->index() : CurrentDevice(), element, sizes, strides);
  if (MarksNewMemory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<DType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  at::Tensor tensor =
      EmptyStrided(sizes, ContiguousStrides(sizes), dtype, layout, device, pin_memory);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// Grows the storage first, so that a failure leaves the tensor as it was.
void SetGeometry(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                 int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (bytes > tensor.storage().nbytes()) ResizeStorage(tensor.storage(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const at::Tensor& Resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  if (self.sizes() != sizes) {
    auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
    SetGeometry(self, sizes, ContiguousStrides(sizes), self.storage_offset());
    if (MarksNewMemory()) at::native::fill_resize_deterministic_(self, old_bytes);
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's schema.
}

at::Tensor& SetStorage(at::Tensor& self, c10::Storage storage, int64_t offset,
                       c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  if (storage.device_type() == kTpu) {
    int64_t start = WidenToWholeStorage(storage);
    TORCH_CHECK(start % self.element_size() == 0, "a part of a tpu storage that starts at byte ",
                start, " cannot hold ", self.scalar_type());
    offset += start / self.element_size();
  }
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  SetGeometry(self, sizes, strides.data() ? strides.vec() : ContiguousStrides(sizes), offset);
  return self;
}

at::Tensor& SetEmpty(at::Tensor& self) {
  return SetStorage(self, NewStorage(self.device().index(), 0), 0, {0}, {});
}

// Saying yes lets Module.to keep its Parameter objects, and with them tied weights.
bool CanShallowCopy(const at::Tensor& self, const at::Tensor& from) {
  auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_cuda() || IsTpu(tensor)) &&
           tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested();
  };
  return is_plain(self) && is_plain(from) &&
         self.key_set().has(c10::DispatchKey::Python) ==
             from.key_set().has(c10::DispatchKey::Python);
}

void RecordStream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

}  // namespace

at::Tensor NewTensor(c10::DeviceIndex device, DType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides) {
  size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  at::Tensor tensor = OnStorage(NewStorage(device, bytes), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

at::Tensor SameView(const at::Tensor& like, c10::Storage storage) {
  at::Tensor tensor = OnStorage(std::move(storage), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

bool FillsStorage(const at::Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.nbytes() == tensor.storage().nbytes() &&
         tensor.is_non_overlapping_and_dense();
}

Dims DenseStrides(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor.strides().vec();
  return at::infer_dense_strides(tensor.sizes(), tensor.strides());
}

Dims ContiguousStrides(c10::IntArrayRef sizes) {
  return c10::IntArrayRef(c10::contiguous_strides(sizes)).vec();
}

void ResizeOutput(const at::Tensor& out, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  if (out.sizes() != sizes) SetGeometry(out, sizes, strides, out.storage_offset());
}

void RegisterTensorOps() {
  auto& aten = NewLibrary();
  aten.impl("empty.memory_format", Empty);
  aten.impl("empty_strided", EmptyStrided);
  aten.impl("resize_", Resize);
  aten.impl("set_", SetEmpty);
  aten.impl("set_.source_Storage_storage_offset", SetStorage);
  aten.impl("_has_compatible_shallow_copy_type", CanShallowCopy);
  aten.impl("record_stream", RecordStream);

  // PyTorch's own kernels, which touch only metadata.
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("set_.source_Storage",
            static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view", at::native::view);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("view_as_real", at::native::view_as_real);
}

}  // namespace torch_tpu::device
