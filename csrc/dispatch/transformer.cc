#include "dispatch/transformer.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_native_multi_head_attention_native.h>
#include <ATen/ops/_nested_tensor_from_mask_left_aligned_native.h>
#include <ATen/ops/_transformer_encoder_layer_fwd_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/to_padded_tensor_native.h>

#include "device/library.h"
#include "device/tensor.h"
#include "dispatch/fallback.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

// An encoder that is given a padding mask passes a nested tensor through its layers. Ours keeps
// the padding as gaps in its storage, so that the shapes do not depend on the lengths.
struct Sequences {
  Tensor padded;   // [batch, position, width]
  Tensor lengths;  // On the CPU.

  // Returns nothing for a nested tensor that has another layout.
  static std::optional<Sequences> From(const Tensor& nested) {
    const auto* impl = at::native::get_nested_tensor_impl(nested);
    Tensor all = impl->get_unsafe_storage_as_tensor();
    if (nested.dim() != 3 || !impl->opt_size(2) || all.numel() == 0 ||
        all.numel() % (nested.size(0) * nested.size(2)) != 0) {
      return std::nullopt;
    }
    Sequences sequences{all.view({nested.size(0), -1, nested.size(2)}),
                        impl->get_nested_sizes().select(1, 0)};
    bool is_ours = impl->get_storage_offsets().equal(sequences.Offsets()) &&
                   impl->get_nested_strides().equal(sequences.Strides());
    return is_ours ? std::optional(sequences) : std::nullopt;
  }

  Tensor Strides() const {
    return at::tensor({padded.size(2), int64_t{1}}).repeat({padded.size(0), 1});
  }
  Tensor Offsets() const { return at::arange(padded.size(0)).mul(padded.size(1) * padded.size(2)); }

  Tensor Nested() const {
    Tensor widths = lengths.new_full(lengths.sizes(), padded.size(2));
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        padded.flatten().clone(), at::stack({lengths, widths}, 1), Strides(), Offsets());
  }

  Tensor IsPadding() const {
    return at::arange(padded.size(1)).ge(lengths.unsqueeze(1)).to(padded.device());
  }
};

Tensor NestedFromMask(const Tensor& x, const Tensor& mask, bool /*check*/) {
  return Sequences{x, mask.cumprod(1).sum(1).cpu()}.Nested();
}

void NestedEncoderLayer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<Sequences> found =
      Sequences::From(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor());
  if (!found)
    return RunOnCpu(op, *stack, "the tpu device needs a padding mask, or the jagged layout");
  const Sequences& sequences = *found;
  torch::jit::peek(*stack, 0, op.schema().arguments().size()) = sequences.padded;
  // The last two arguments are a mask and its type, which is 1 for padding.
  torch::jit::drop(*stack, 2);
  torch::jit::push(*stack, sequences.IsPadding(), 1);
  op.callBoxed(stack);
  stack->back() = Sequences{stack->back().toTensor(), sequences.lengths}.Nested();
}

Tensor ToPadded(const Tensor& nested, double fill, at::OptionalIntArrayRef sizes) {
  std::optional<Sequences> sequences = Sequences::From(nested);
  if (!sequences || !sizes || *sizes != sequences->padded.sizes())
    return at::native::NestedTensor_to_padded_tensor_generic(nested.contiguous(), fill, sizes);
  return sequences->padded.masked_fill(sequences->IsPadding().unsqueeze(2), fill);
}

}  // namespace

void RegisterTransformerOps() {
  auto& aten = device::NewLibrary();
  aten.impl("_nested_tensor_from_mask", NestedFromMask);
  // PyTorch's own kernels, which only call other ops.
  aten.impl("_native_multi_head_attention", at::native::native_multi_head_attention_cpu);
  aten.impl("_nested_tensor_from_mask_left_aligned",
            at::native::NestedTensor_nested_tensor_from_mask_left_aligned);
  aten.impl("_transformer_encoder_layer_fwd", at::native::transformer_encoder_layer_forward);

  auto& nested = device::NewLibrary("aten", c10::DispatchKey::NestedTensorPrivateUse1);
  nested.impl("_transformer_encoder_layer_fwd",
              torch::CppFunction::makeFromBoxedFunction<NestedEncoderLayer>());
  nested.impl("to_padded_tensor", ToPadded);
}

}  // namespace torch_tpu::dispatch
