#include "distributed/transport.h"

#include <ATen/ops/empty_like.h>

#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"

namespace torch_tpu::distributed {

using at::Tensor;
using tape::DataRef;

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
