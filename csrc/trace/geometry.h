#pragma once

#include "device/tensor.h"
#include "trace/view.h"

namespace torch_tpu::trace {

inline Geometry GeometryOf(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(),
          device::StoredDType(tensor.scalar_type()),
          static_cast<int64_t>(tensor.storage().nbytes())};
}

}  // namespace torch_tpu::trace
