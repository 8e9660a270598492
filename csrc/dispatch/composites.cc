#include "dispatch/composites.h"

#include <ATen/ScalarOps.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/_efficientzerotensor_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mvlgamma_native.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "device/library.h"
#include "device/tensor.h"
#include "dispatch/record.h"
#include "trace/call.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool IsMask(const Tensor& index) {
  return index.scalar_type() == DType::Bool || index.scalar_type() == DType::Byte;
}

bool Equal(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.device() == b.device(),
              "Cannot compare two tensors on different devices. Got: ", a.device(), " and ",
              b.device());
  return a.sizes() == b.sizes() && (a.numel() == 0 || a.eq(b).all().item<bool>());
}

// The bounds settle the size on the host, and reach the device as runtime scalars.
Tensor& Ramp(const c10::Scalar& start, const c10::Scalar& step, int64_t size, Tensor& out) {
  if (out.numel() != size) device::ResizeOutput(out, {size}, {1});
  Record("ramp_", {out, start, step});
  return out;
}

Tensor& Arange(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
               Tensor& out) {
  int64_t size = out.scalar_type() == DType::Long
                     ? at::native::compute_arange_size<int64_t>(start, end, step)
                     : at::native::compute_arange_size<double>(start, end, step);
  return Ramp(start, step, size, out);
}

Tensor& InclusiveRange(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
                       Tensor& out) {
  at::native::arange_check_bounds(start, end, step);
  auto size = static_cast<int64_t>((end.toDouble() - start.toDouble()) / step.toDouble() + 1);
  return Ramp(start, step, size, out);
}

// PyTorch's own `mul_.Scalar` is an out= call, which takes a new buffer. Adam would then hold its
// state twice.
Tensor& Scale(Tensor& self, const c10::Scalar& factor) {
  return self.mul_(at::native::wrapped_scalar_tensor(factor));
}

// Stochastic depth gives each layer another probability. As a runtime scalar, it lets the layers
// share their programs, but its range has to be checked here.
Tensor& Bernoulli(Tensor& self, double p, std::optional<at::Generator> generator) {
  TORCH_CHECK(0 <= p && p <= 1, "bernoulli_ expects p to be in [0, 1], but got p=", p);
  Record("coin_", {self, p, std::move(generator)});
  return self;
}

// Lengths change with every batch, so they go to the device as data and stay out of the program.
Tensor Lengths(c10::IntArrayRef lengths, const Tensor& like) {
  return at::tensor(lengths).to(like.device());
}

std::tuple<Tensor, Tensor> CtcLoss(const Tensor& log_probs, const Tensor& targets,
                                   c10::IntArrayRef input_lengths, c10::IntArrayRef target_lengths,
                                   int64_t blank, bool zero_infinity) {
  return at::_ctc_loss(log_probs, targets, Lengths(input_lengths, log_probs),
                       Lengths(target_lengths, log_probs), blank, zero_infinity);
}

Tensor CtcLossBackward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                       c10::IntArrayRef input_lengths, c10::IntArrayRef target_lengths,
                       const Tensor& losses, const Tensor& alphas, int64_t blank,
                       bool zero_infinity) {
  return at::_ctc_loss_backward(grad, log_probs, targets, Lengths(input_lengths, grad),
                                Lengths(target_lengths, grad), losses, alphas, blank,
                                zero_infinity);
}

// `x[mask] = number` is a selection, which needs no look at the mask.
bool IsMaskedFill(const trace::Overload& overload, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Tensor> indices = trace::TensorsIn(arguments[1]);
  return overload.implementation->traits().selects_by_mask && indices.size() == 1 &&
         IsMask(indices[0]) && arguments[2].toTensor().dim() == 0;
}

}  // namespace

void PrepareIndices(const trace::Overload& overload, trace::Stack& stack) {
  c10::ArrayRef<c10::IValue> arguments =
      torch::jit::last(stack, overload.schema.arguments().size());
  const Tensor& self = arguments[0].toTensor();
  TORCH_CHECK(device::IsTpu(self),
              "indices should be either on cpu or on the same device as the indexed "
              "tensor (",
              self.device(), ")");
  bool keeps_mask = IsMaskedFill(overload, arguments);

  c10::List<OptionalTensor> prepared;
  int64_t dim = 0;
  for (const c10::IValue& entry : arguments[1].toListRef()) {
    Tensor index = entry.isTensor() ? entry.toTensor() : Tensor();
    bool is_mask = index.defined() && IsMask(index);
    if (is_mask && index.scalar_type() == DType::Byte) {
      TORCH_WARN("indexing with dtype torch.uint8 is now deprecated. Use a mask of torch.bool.");
    }
    int64_t covered = is_mask ? index.dim() : 1;
    TORCH_CHECK_INDEX(dim + covered <= self.dim(), "too many indices for tensor of dimension ",
                      self.dim());
    TORCH_CHECK_INDEX(!is_mask || index.sizes() == self.sizes().slice(dim, covered),
                      "The shape of the mask ", index.sizes(),
                      " does not match the shape of the indexed tensor ", self.sizes(),
                      " at index ", dim);
    dim += covered;
    if (!index.defined()) {
      prepared.push_back(std::nullopt);
    } else if (is_mask && !keeps_mask) {
      for (const Tensor& along : index.nonzero().to(self.device()).unbind(1))
        prepared.push_back(along);
    } else {
      prepared.push_back(index.to(self.device()));
    }
  }
  stack[stack.size() - arguments.size() + 1] = prepared;
}

void RegisterComposites() {
  auto& aten = device::NewLibrary();
  aten.impl("arange.start_out", Arange);
  aten.impl("range.out", InclusiveRange);
  aten.impl("equal", Equal);
  aten.impl("mvlgamma.out", at::native::mvlgamma_out);
  aten.impl("_efficientzerotensor",
            static_cast<at::_ops::_efficientzerotensor::schema*>(at::zeros_symint));
  aten.impl("rsub.Tensor", [](const Tensor& a, const Tensor& b, const c10::Scalar& alpha) {
    return b.sub(a, alpha);
  });

  aten.impl("mul_.Scalar", Scale);
  aten.impl("bernoulli_.float", Bernoulli);
  aten.impl("_ctc_loss", CtcLoss);
  aten.impl("_ctc_loss_backward", CtcLossBackward);
}

}  // namespace torch_tpu::dispatch
