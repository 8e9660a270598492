#include "distributed/transport.h"

#include <ATen/ops/empty_like.h>

#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"

namespace torch_tpu::distributed {

using at::Tensor;
using tape::DataRef;

std::string Collective::Describe(const Type& input, const char* suffix) const {
  constexpr std::array kReductions = {"sum", "product", "min", "max"};
  std::string text = c10::str(name, " on ", Product(input.shape), " elements of ", input.dtype);
  if (kind == kAllReduce || kind == kReduceScatter)
    text += c10::str(" by ", kReductions.at(reduction));
  if (kind == kBroadcast && !name.starts_with("send")) text += c10::str(" from rank ", root);
  text += suffix;
  return shape.empty() ? text : c10::str(text, " (shape ", c10::IntArrayRef(shape), ")");
}

Tensor Whole(const Tensor& vector) {
  bool is_whole = [&] {
    auto state = device::DeviceState::Lock(vector.device().index());
    const DataRef& data = device::StateOf(vector).data;
    return device::FillsStorage(vector) && data && data->type().dtype == vector.scalar_type() &&
           Product(data->type().shape) == vector.numel();
  }();
  if (is_whole) return vector;
  Tensor copy = at::empty_like(vector);
  dispatch::Record("assign_", {copy, vector});
  return copy;
}

}  // namespace torch_tpu::distributed
