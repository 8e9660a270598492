// How a whole buffer is padded, and the host's side of moving an array into or out of one.
#pragma once

#include <memory>

#include "hlo/instruction.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

struct Padding {
  Layout layout;
  Type buffer_type;
  Hash id;
};
// Null stands for no padding.
using PaddingRef = std::shared_ptr<const Padding>;

PaddingRef PaddingOf(const Layout& layout, DType dtype);

// Both take row-major arrays in the host's memory. `PadOnHost` leaves the padding's bytes alone.
void PadOnHost(const Padding& padding, const void* exact, void* padded);
void CropOnHost(const Padding& padding, const void* padded, void* exact);

// Emits a vector of the buffer's elements, without the padding.
hlo::Value FlattenWithoutPadding(const hlo::Value& buffer, const PaddingRef& padding);

}  // namespace torch_tpu::padding
