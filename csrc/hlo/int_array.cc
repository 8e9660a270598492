#include "hlo/int_array.h"

#include <algorithm>

namespace torch_tpu::hlo {
namespace {

// Visits the offset of each element of a strided array, in row-major order.
template <typename Visit>
void ForEachOffset(const Dims& shape, const Dims& strides, int64_t offset, const Visit& visit,
                   size_t dim = 0) {
  if (dim == shape.size()) return visit(offset);
  for (int64_t i = 0; i < shape[dim]; ++i, offset += strides[dim]) {
    if (dim + 1 == shape.size()) {
      visit(offset);
    } else {
      ForEachOffset(shape, strides, offset, visit, dim + 1);
    }
  }
}

// Calls `use` with a zero of the C++ type that stores `dtype`. Returns false if there is none.
template <typename Use>
bool WithElementType(DType dtype, const Use& use) {
  switch (dtype) {
      // clang-format off
    case DType::Bool:   use(bool{});     return true;
    case DType::Char:   use(int8_t{});   return true;
    case DType::Short:  use(int16_t{});  return true;
    case DType::Int:    use(int32_t{});  return true;
    case DType::Long:   use(int64_t{});  return true;
    case DType::Byte:   use(uint8_t{});  return true;
    case DType::UInt16: use(uint16_t{}); return true;
    case DType::UInt32: use(uint32_t{}); return true;
    default:                             return false;
      // clang-format on
  }
}

int64_t CeilDiv(int64_t dividend, int64_t divisor) {
  return std::max<int64_t>(dividend + divisor - 1, 0) / divisor;
}

}  // namespace

IntArray::IntArray(Dims shape, Elements elements)
    : shape_(std::move(shape)), elements_(std::make_shared<Elements>(std::move(elements))) {}

bool IntArray::Supports(DType dtype) {
  return WithElementType(dtype, [](auto /*zero*/) {});
}

IntArray IntArray::Read(const Type& type, const void* host) {
  Elements elements;
  WithElementType(type.dtype, [&]<typename T>(T /*zero*/) {
    const auto* first = static_cast<const T*>(host);
    elements.assign(first, first + Product(type.shape));
  });
  return {type.shape, std::move(elements)};
}

IntArray::Elements IntArray::Expanded() const {
  return is_splat() ? Elements(Product(shape_), (*this)[0]) : *elements_;
}

void IntArray::Write(const Type& type, void* host) const {
  WithElementType(type.dtype, [&]<typename T>(T /*zero*/) {
    auto* first = static_cast<T*>(host);
    for (int64_t i = 0, count = Product(type.shape); i < count; ++i) {
      first[i] = static_cast<T>((*this)[i]);
    }
  });
}

IntArray IntArray::Wrapped(DType dtype) const {
  if (dtype == DType::Long) return *this;
  Elements elements = *elements_;
  WithElementType(dtype, [&]<typename T>(T /*zero*/) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8_t holds a number here.
    for (int64_t& element : elements) element = static_cast<T>(element);
  });
  return {shape_, std::move(elements)};
}

IntArray IntArray::Reshape(Dims shape) const {
  IntArray reshaped = *this;
  reshaped.shape_ = std::move(shape);
  return reshaped;
}

IntArray IntArray::Strided(const Dims& shape, const Dims& strides, int64_t offset) const {
  if (is_splat()) return Reshape(shape);
  Elements elements;
  elements.reserve(Product(shape));
  ForEachOffset(shape, strides, offset, [&](int64_t at) { elements.push_back((*elements_)[at]); });
  return {shape, std::move(elements)};
}

IntArray IntArray::Broadcast(const Dims& shape, const Dims& dims) const {
  Dims own = StridesOf(shape_);
  Dims strides(shape.size(), 0);
  for (size_t i = 0; i < dims.size(); ++i) strides[dims[i]] = shape_[i] == 1 ? 0 : own[i];
  return Strided(shape, strides, 0);
}

IntArray IntArray::Transpose(const Dims& permutation) const {
  return Strided(Pick(shape_, permutation), Pick(StridesOf(shape_), permutation), 0);
}

IntArray IntArray::Reverse(const Dims& dims) const {
  Placement backwards{Dims(shape_.size(), 0), Dims(shape_.size(), 1)};
  for (int64_t dim : dims) {
    backwards.starts[dim] = shape_[dim] - 1;
    backwards.steps[dim] = -1;
  }
  return Slice(backwards, shape_);
}

IntArray IntArray::Slice(const Placement& placement, const Dims& shape) const {
  Dims strides = StridesOf(shape_);
  int64_t offset = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    offset += placement.starts[dim] * strides[dim];
    strides[dim] *= placement.steps[dim];
  }
  return Strided(shape, strides, offset);
}

IntArray IntArray::Overlay(const IntArray& part, const Placement& placement) && {
  Dims strides = StridesOf(shape_);
  Dims firsts, counts;
  int64_t offset = 0;
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    int64_t start = placement.starts[dim];
    int64_t step = placement.steps[dim];
    int64_t first = CeilDiv(-start, step);
    int64_t end = std::min(part.shape_[dim], CeilDiv(shape_[dim] - start, step));
    if (first >= end) return *this;
    firsts.push_back(first);
    counts.push_back(end - first);
    offset += (start + first * step) * strides[dim];
    strides[dim] *= step;
  }
  IntArray inside = part.Slice({firsts, Dims(firsts.size(), 1)}, counts);
  bool is_reusable = elements_.use_count() == 1 && !is_splat();
  Elements elements = is_reusable ? std::move(*elements_) : Expanded();
  int64_t next = 0;
  ForEachOffset(counts, strides, offset, [&](int64_t at) { elements[at] = inside[next++]; });
  return {shape_, std::move(elements)};
}

IntArray IntArray::Combine(const IntArray& other, Operator combine) const {
  Elements elements(is_splat() && other.is_splat() ? 1 : Product(shape_));
  for (int64_t i = 0; i < std::ssize(elements); ++i) elements[i] = combine((*this)[i], other[i]);
  return {shape_, std::move(elements)};
}

IntArray IntArray::Select(const IntArray& if_true, const IntArray& if_false) const {
  if (is_splat()) return (*this)[0] ? if_true : if_false;
  Elements elements(Product(shape_));
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    elements[i] = (*this)[i] ? if_true[i] : if_false[i];
  }
  return {shape_, std::move(elements)};
}

IntArray IntArray::Reduce(const Dims& dims, int64_t initial, Operator combine) const {
  Dims kept = OtherDims(dims, std::ssize(shape_));
  Dims shape = Pick(shape_, kept);
  Dims kept_strides = StridesOf(shape);
  Dims strides(shape_.size(), 0);
  for (size_t i = 0; i < kept.size(); ++i) strides[kept[i]] = kept_strides[i];

  Elements elements(Product(shape), initial);
  int64_t next = 0;
  ForEachOffset(shape_, strides, 0,
                [&](int64_t at) { elements[at] = combine(elements[at], (*this)[next++]); });
  return {shape, std::move(elements)};
}

IntArray IntArray::Scan(int64_t dim, Operator combine) const {
  Dims strides = StridesOf(shape_);
  Elements elements = Expanded();
  ForEachOffset(WithSize(shape_, dim, shape_[dim] - 1), strides, strides[dim], [&](int64_t at) {
    elements[at] = combine(elements[at - strides[dim]], elements[at]);
  });
  return {shape_, std::move(elements)};
}

IntArray IntArray::Gather(const Dims& dims, const IntArray& points, const Dims& shape) const {
  Dims strides = StridesOf(shape_);
  Dims rest = OtherDims(dims, std::ssize(shape_));
  Dims window = Pick(shape_, rest), window_strides = Pick(strides, rest);
  Elements elements;
  elements.reserve(Product(shape));
  for (int64_t next = 0, end = Product(points.shape_); next < end;) {
    int64_t offset = 0;
    for (int64_t dim : dims) {
      offset += std::clamp<int64_t>(points[next++], 0, shape_[dim] - 1) * strides[dim];
    }
    ForEachOffset(window, window_strides, offset,
                  [&](int64_t at) { elements.push_back((*this)[at]); });
  }
  return {shape, std::move(elements)};
}

IntArray IntArray::Scatter(const Dims& dims, const IntArray& points, const IntArray& updates,
                           Operator combine) const {
  Dims strides = StridesOf(shape_);
  Dims rest = OtherDims(dims, std::ssize(shape_));
  Dims window = Pick(shape_, rest), window_strides = Pick(strides, rest);
  Elements elements = Expanded();
  int64_t next_update = 0;
  for (int64_t next = 0, end = Product(points.shape_); next < end;) {
    int64_t offset = 0;
    bool is_inside = true;
    for (int64_t dim : dims) {
      int64_t index = points[next++];
      is_inside &= index >= 0 && index < shape_[dim];
      if (is_inside) offset += index * strides[dim];
    }
    ForEachOffset(window, window_strides, offset, [&](int64_t at) {
      int64_t update = updates[next_update++];
      if (is_inside) elements[at] = combine(elements[at], update);
    });
  }
  return {shape_, std::move(elements)};
}

}  // namespace torch_tpu::hlo
