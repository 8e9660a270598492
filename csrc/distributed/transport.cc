#include "distributed/transport.h"

#include <ATen/ops/empty_like.h>

#include "device/tensor.h"
#include "dispatch/record.h"
#include "tape/tape.h"

namespace torch_tpu::distributed {

using at::Tensor;
using graph::DataRef;
using graph::Tape;

Tensor Whole(const Tensor& vector) {
  bool is_whole = [&] {
    auto tape = Tape::Lock(vector.device().index());
    const DataRef& data = device::StateOf(vector).data;
    return device::FillsStorage(vector) && data && data->type().dtype == vector.scalar_type() &&
           Product(data->type().shape) == vector.numel();
  }();
  if (is_whole) return vector;
  Tensor copy = at::empty_like(vector);
  device::Record("assign_", {copy, vector});
  return copy;
}

}  // namespace torch_tpu::distributed
