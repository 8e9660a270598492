#include "dispatch/packing.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_pack_padded_sequence_backward_native.h>
#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/index.h>

#include "device/library.h"
#include "device/tensor.h"

// These kernels run PyTorch's own on an array of positions, on the host. That checks the arguments,
// and tells where each element comes from.
namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

bool CanGatherFrom(const Tensor& source, const Tensor& sizes) {
  return !at::areAnyTensorSubclassLike({source, sizes}) && device::IsTpu(source) &&
         source.dim() > 0 && source.numel() > 0;
}

// Returns [time, batch, ...]. `rows` is [time, batch], and is negative past the end of a sequence.
Tensor Spread(const Tensor& data, const Tensor& rows, const c10::Scalar& fill) {
  Tensor index = rows.to(data.device());
  Dims shape = rows.sizes().vec();
  shape.resize(data.dim() + 1, 1);
  return at::index(data, {index.clamp_min(0)})
      .masked_fill(index.lt(0).view(shape), fill)
      .contiguous();
}

std::tuple<Tensor, Tensor> Pack(const Tensor& input, const Tensor& lengths, bool batch_first) {
  if (!CanGatherFrom(input, lengths) || input.dim() < 2)
    return at::native::_pack_padded_sequence(input, lengths, batch_first);
  Tensor padded = batch_first ? input.transpose(0, 1) : input;
  int64_t time = padded.size(0), batch = padded.size(1);
  auto [cells, batch_sizes] = at::native::_pack_padded_sequence(
      at::arange(time * batch).view({time, batch}), lengths, /*batch_first=*/false);
  return {at::index(padded, {cells.floor_divide(batch), cells.remainder(batch)}).contiguous(),
          batch_sizes};
}

std::tuple<Tensor, Tensor> Unpack(const Tensor& data, const Tensor& batch_sizes, bool batch_first,
                                  const c10::Scalar& fill, int64_t total_length) {
  if (!CanGatherFrom(data, batch_sizes))
    return at::native::_pad_packed_sequence(data, batch_sizes, batch_first, fill, total_length);
  auto [rows, lengths] = at::native::_pad_packed_sequence(at::arange(data.size(0)), batch_sizes,
                                                          /*batch_first=*/false, -1, total_length);
  Tensor padded = Spread(data, rows, fill);
  return {batch_first ? padded.transpose(0, 1) : padded, lengths};
}

Tensor PackBackward(const Tensor& grad, c10::SymIntArrayRef input_size, const Tensor& batch_sizes,
                    bool batch_first) {
  if (!CanGatherFrom(grad, batch_sizes)) {
    return at::native::_pack_padded_sequence_backward_symint(grad, input_size, batch_sizes,
                                                             batch_first);
  }
  int64_t time = input_size.at(batch_first ? 1 : 0).expect_int();
  return std::get<0>(Unpack(grad, batch_sizes, batch_first, 0, time));
}

}  // namespace

void RegisterPacking() {
  device::NewLibrary().impl("_pack_padded_sequence", Pack);
  // Autograd differentiates these two through the ops that they call.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    auto& aten = device::NewLibrary("aten", key);
    aten.impl("_pad_packed_sequence", Unpack);
    aten.impl("_pack_padded_sequence_backward", PackBackward);
  }
}

}  // namespace torch_tpu::dispatch
