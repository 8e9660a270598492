#include "padding/padding.h"

#include <cstring>

#include "hlo/shape.h"

namespace torch_tpu::padding {

PaddingRef PaddingOf(const Layout& layout, DType dtype) {
  if (!IsDynamic(layout)) return nullptr;
  return std::make_shared<Padding>(layout, Type{Bounds(layout), dtype}, HashOf(layout));
}

void PadOnHost(const Padding& padding, const void* exact, void* padded) {
  size_t width = c10::elementSize(padding.buffer_type.dtype);
  ForEachRun(padding.layout, [&](int64_t from, int64_t to, int64_t count) {
    std::memcpy(static_cast<char*>(padded) + to * width,
                static_cast<const char*>(exact) + from * width, count * width);
  });
}

void CropOnHost(const Padding& padding, const void* padded, void* exact) {
  size_t width = c10::elementSize(padding.buffer_type.dtype);
  ForEachRun(padding.layout, [&](int64_t to, int64_t from, int64_t count) {
    std::memcpy(static_cast<char*>(exact) + to * width,
                static_cast<const char*>(padded) + from * width, count * width);
  });
}

hlo::Value FlattenWithoutPadding(const hlo::Value& buffer, const PaddingRef& padding) {
  if (!padding) return hlo::Flatten(buffer);
  Dims bounds;
  Dims sizes;
  Axis all = Merged(padding->layout);
  for (const Axis::Factor& factor : all.factors()) {
    bounds.push_back(factor.bound);
    sizes.push_back(factor.size);
  }
  Dims starts(sizes.size(), 0);
  Dims steps(sizes.size(), 1);
  return hlo::Flatten(hlo::Slice(hlo::Reshape(buffer, bounds), starts, sizes, steps));
}

}  // namespace torch_tpu::padding
