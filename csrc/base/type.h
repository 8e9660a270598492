#pragma once

#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

namespace torch_tpu {

using DType = c10::ScalarType;
using Dims = std::vector<int64_t>;

inline int64_t Product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

// Returns begin, begin + 1, ..., end - 1.
inline Dims Range(int64_t begin, int64_t end) {
  Dims dims(std::max<int64_t>(end - begin, 0));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

// Returns int32 if that can index `count` elements, and otherwise int64, which a TPU only emulates.
inline DType IndexDType(int64_t count) {
  return count <= std::numeric_limits<int32_t>::max() ? DType::Int : DType::Long;
}

// The unsigned integer that is as wide as `dtype`, which must not be complex128.
inline DType BitsOf(DType dtype) {
  size_t width = c10::elementSize(dtype);
  if (width <= 2) return width == 1 ? DType::Byte : DType::UInt16;
  return width == 4 ? DType::UInt32 : DType::UInt64;
}

// The type of a dense, row-major array.
struct Type {
  Dims shape;
  DType dtype = DType::Float;

  int64_t bytes() const { return Product(shape) * static_cast<int64_t>(c10::elementSize(dtype)); }
  auto operator<=>(const Type&) const = default;
};

// Returns the type as a user would write it, such as "float32[2, 3]".
std::string Spelling(const Type& type);

enum class Overflow : uint8_t { kWrap, kRaise };

// If `number` is subnormal in `dtype`, returns the smallest normal number with the same sign, and
// otherwise `number`. XLA flushes subnormals to zero, so without this `log(x + 1e-40)` would lose
// its epsilon.
c10::Scalar RoundSubnormalUp(const c10::Scalar& number, DType dtype);

// One element of any dtype, as it lies in memory.
using ElementBytes = std::array<char, sizeof(c10::complex<double>)>;
// Converts `number` to the bytes of one `dtype` element, after applying RoundSubnormalUp.
ElementBytes Encode(const c10::Scalar& number, DType dtype, Overflow overflow = Overflow::kWrap);

}  // namespace torch_tpu
