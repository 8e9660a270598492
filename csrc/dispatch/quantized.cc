#include "dispatch/quantized.h"

#include <ATen/ops/_empty_affine_quantized.h>
#include <ATen/ops/_empty_per_channel_affine_quantized.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/quantized/QTensorImpl.h>

#include <limits>

#include "device/library.h"
#include "device/tensor.h"
#include "dispatch/fallback.h"
#include "dispatch/record.h"
#include "hlo/shape.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

// Returns the integers of a quantized tensor on either device, as a view.
Tensor LevelsOf(const Tensor& quantized) {
  DType dtype = quantized.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype == DType::QInt8 || dtype == DType::QUInt8 || dtype == DType::QInt32,
      "the tpu device does not support the dtype ", dtype);
  Tensor levels = at::empty({0}, quantized.options().dtype(c10::toUnderlying(dtype)));
  return levels.set_(quantized.storage(), quantized.storage_offset(), quantized.sizes(),
                     quantized.strides());
}

// Returns the scale and the zero point, which broadcast against the tensor.
std::pair<Tensor, Tensor> GridOf(const Tensor& quantized) {
  at::TensorOptions floats(quantized.device());
  floats = floats.dtype(DType::Float);
  if (quantized.qscheme() == at::kPerTensorAffine) {
    return {at::scalar_tensor(quantized.q_scale(), floats),
            at::scalar_tensor(quantized.q_zero_point(), floats)};
  }
  TORCH_CHECK_NOT_IMPLEMENTED(quantized.qscheme() == at::kPerChannelAffine,
                              "the tpu device needs zero points that are integers");
  Dims shape = hlo::WithSize(Dims(quantized.dim(), 1), quantized.q_per_channel_axis(), -1);
  return {quantized.q_per_channel_scales().to(floats).view(shape),
          quantized.q_per_channel_zero_points().to(floats).view(shape)};
}

Tensor Dequantize(const Tensor& self) {
  auto [scale, zero_point] = GridOf(self);
  return LevelsOf(self).sub(zero_point).mul(scale);
}

Tensor& CopyQuantized(Tensor& self, const Tensor& source, bool non_blocking) {
  TORCH_CHECK(self.is_quantized(),
              "Copying from quantized Tensor to non-quantized Tensor is not "
              "allowed, please use dequantize to get a float Tensor from a quantized Tensor");
  Tensor levels = LevelsOf(self);
  if (source.is_quantized()) {
    TORCH_CHECK(self.dtype() == source.dtype() && self.qscheme() == source.qscheme(),
                "a quantized tensor can be copied only to one of the same dtype and scheme");
    levels.copy_(LevelsOf(source), non_blocking);
    static_cast<at::QTensorImpl*>(self.unsafeGetTensorImpl())->set_quantizer_(source.quantizer());
    return self;
  }
  TORCH_CHECK(source.scalar_type() == DType::Float, "Quantize only works on Float Tensor, got ",
              source.dtype());
  auto [scale, zero_point] = GridOf(self);
  int64_t count = int64_t{1} << 8 * levels.element_size();
  int64_t low = levels.is_signed() ? -count / 2 : 0;
  Tensor steps = source.to(self.device()).mul(scale.reciprocal()).add(zero_point).round();
  levels.copy_(steps.clamp(low, low + count).to(DType::Long).clamp_max(low + count - 1));
  return self;
}

Tensor QuantizePerTensor(const Tensor& self, double scale, int64_t zero_point, DType dtype) {
  return at::_empty_affine_quantized(self.sizes(), self.options().dtype(dtype), scale, zero_point,
                                     self.suggest_memory_format())
      .copy_(self);
}

Tensor QuantizePerChannel(const Tensor& self, const Tensor& scales, const Tensor& zero_points,
                          int64_t axis, DType dtype) {
  return at::_empty_per_channel_affine_quantized(self.sizes(), scales, zero_points, axis,
                                                 self.options().dtype(dtype))
      .copy_(self);
}

// An observer for each channel gets its state's size from the first tensor that it sees.
std::tuple<Tensor, Tensor> ObserveAndFakeQuantize(const Tensor& self, const Tensor& observes,
                                                  const Tensor& snaps, Tensor& least,
                                                  Tensor& greatest, Tensor& scale,
                                                  Tensor& zero_point, double weight, int64_t low,
                                                  int64_t high, int64_t axis, bool is_per_channel,
                                                  bool is_symmetric) {
  if (is_per_channel && least.numel() == 0) {
    least.resize_({self.size(axis)}).fill_(std::numeric_limits<float>::infinity());
    greatest.resize_as_(least).copy_(least.neg());
    scale.resize_(least.sizes());
    zero_point.resize_(least.sizes());
  }
  std::vector<Tensor> results =
      Record("observe_and_fake_quantize",
             {self, observes, snaps, least, greatest, scale, zero_point, weight, low, high,
              is_per_channel ? std::optional(axis) : std::nullopt, is_symmetric});
  return {results[0], results[1]};
}

}  // namespace

void RegisterQuantizedOps() {
  auto& dense = device::NewLibrary();
  dense.impl("_fused_moving_avg_obs_fq_helper", ObserveAndFakeQuantize);
  dense.impl("quantize_per_tensor", QuantizePerTensor);
  dense.impl("quantize_per_channel", QuantizePerChannel);
  dense.impl("dequantize.self", [](const Tensor& self) { return self.to(DType::Float); });

  auto& quantized = device::NewLibrary("aten", c10::DispatchKey::QuantizedPrivateUse1);
  BorrowKernels(quantized,
                "_empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized "
                "empty_like qscheme q_scale q_zero_point q_per_channel_scales "
                "q_per_channel_zero_points q_per_channel_axis as_strided view _reshape_alias clone "
                "squeeze squeeze.dim squeeze.dims unfold unsqueeze",
                c10::DispatchKey::QuantizedCPU);
  quantized.impl("copy_", CopyQuantized);
  // PyTorch's `clone` calls this op in the place of `copy_`.
  quantized.impl("_copy_from", [](const Tensor& source, const Tensor& target, bool non_blocking) {
    return Tensor(target.copy_(source, non_blocking));
  });
  quantized.impl("dequantize.self", Dequantize);
  quantized.impl("int_repr", [](const Tensor& self) { return LevelsOf(self).clone(); });
}

}  // namespace torch_tpu::dispatch
