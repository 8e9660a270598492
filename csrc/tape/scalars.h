#pragma once

#include <functional>

#include "base/lru.h"
#include "tape/data.h"

namespace torch_tpu::tape {

// Copies a row-major array to the device, with this padding. It does not wait for the device.
using Uploader = std::function<DataRef(const Type&, const void* host, const PaddingRef&)>;

// The runtime scalars that a device was given lately, so that each value is uploaded only once.
class RuntimeScalars {
 public:
  explicit RuntimeScalars(Uploader upload) : upload_(std::move(upload)) {}

  DataRef Get(const ElementBytes& bytes, DType dtype);

 private:
  Uploader upload_;
  Lru<DataRef> uploaded_{2048};
};

}  // namespace torch_tpu::tape
