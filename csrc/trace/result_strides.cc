#include "trace/result_strides.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>

#include "device/tensor.h"
#include "trace/call.h"

namespace torch_tpu::trace {
namespace {

at::Tensor AsMeta(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Dims PointwiseStrides(const Dims& shape, const std::vector<at::Tensor>& tensors) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).declare_static_dtype_and_device(c10::kByte, c10::kMeta);
  config.add_owned_output(at::Tensor());
  bool has_input = false;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() == 0 || !at::is_expandable_to(tensor.sizes(), shape)) continue;
    config.add_owned_const_input(AsMeta(tensor));
    has_input = true;
  }
  if (!has_input) return device::ContiguousStrides(shape);
  at::Tensor output = config.build().output();
  return output.sizes() == shape ? output.strides().vec() : device::ContiguousStrides(shape);
}

Dims ColumnMajorStrides(const Dims& shape) {
  Dims strides = device::ContiguousStrides(shape);
  if (shape.size() >= 2) {
    strides.end()[-2] = 1;
    strides.back() = std::max<int64_t>(shape.end()[-2], 1);
  }
  return strides;
}

Dims MemoryFormatStrides(const Dims& shape, const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    c10::MemoryFormat format = tensor.suggest_memory_format();
    if (tensor.dim() != std::ssize(shape)) continue;
    if (format == c10::MemoryFormat::ChannelsLast) return c10::get_channels_last_strides_2d(shape);
    if (format == c10::MemoryFormat::ChannelsLast3d)
      return c10::get_channels_last_strides_3d(shape);
  }
  return device::ContiguousStrides(shape);
}

bool HasWrongMeta(const Implementation& implementation, const Stack& inputs) {
  const lower::Traits& traits = implementation.traits();
  if (!traits.meta_fails_on_empty_index) return traits.has_wrong_meta;
  int index = implementation.schema.argumentIndexWithName("index").value_or(-1);
  return inputs.at(index).toTensor().numel() == 0;
}

}  // namespace

std::vector<at::Tensor> RunMeta(const Implementation& implementation, const Stack& inputs) {
  if (!implementation.meta || !implementation.handle) return {};
  if (HasWrongMeta(implementation, inputs)) return {};
  Stack stack = MapTensors(inputs, AsMeta);
  implementation.meta->callBoxed(*implementation.handle, {}, &stack);
  return TensorsIn(stack);
}

Dims ResultStrides(lower::Strides rule, const Dims& shape, const Stack& inputs) {
  if (rule == lower::Strides::kContiguous || shape.empty()) return device::ContiguousStrides(shape);
  if (rule == lower::Strides::kColumnMajor) return ColumnMajorStrides(shape);
  std::vector<at::Tensor> tensors = TensorsIn(inputs);
  if (rule == lower::Strides::kMemoryFormat) return MemoryFormatStrides(shape, tensors);
  if (rule == lower::Strides::kPointwise) return PointwiseStrides(shape, tensors);
  return tensors.at(0).sizes() == shape ? device::DenseStrides(tensors[0])
                                        : device::ContiguousStrides(shape);
}

}  // namespace torch_tpu::trace
