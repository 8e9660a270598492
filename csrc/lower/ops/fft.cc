// Fourier transforms.

#include <numbers>

#include "lower/common.h"
#include "lower/matrix.h"

namespace torch_tpu::lower {
namespace {

// A double-precision transform up to kShortLength is one matrix product. So is one of a prime
// length, which cannot be split, up to kLongestPrime.
constexpr int64_t kShortLength = 64;
constexpr int64_t kLongestPrime = 4096;

// Returns the matrix of roots of unity exp(-2 pi i * row * column / length).
Value Roots(int64_t rows, int64_t columns, int64_t length) {
  Value steps = Iota({rows, columns}, 0) * Iota({rows, columns}, 1) % length;
  Value angle = Convert(steps, DType::Double) * (-2 * std::numbers::pi / length);
  return Complex(Cos(angle), Sin(angle));
}

// A TPU has no FFT in double precision, so this is the Cooley-Tukey algorithm, built from matrix
// products.
Value DoubleFft(const Value& x) {
  int64_t length = x.size(-1);
  int64_t rows = length <= kShortLength ? 1 : static_cast<int64_t>(std::sqrt(length));
  while (length % rows != 0) --rows;
  if (rows == 1) {
    TPU_REQUIRE(length <= kLongestPrime);
    return Contract(x, {{}, {x.rank() - 1}}, Roots(length, length, length), {{}, {0}});
  }
  int64_t columns = length / rows;
  Value grid = Reshape(x, Join(Leading(x.shape(), 1), {rows, columns}));
  Value down = SwapLastDims(DoubleFft(SwapLastDims(grid))) * Roots(rows, columns, length);
  return Reshape(SwapLastDims(DoubleFft(down)), x.shape());
}

bool IsDouble(const Value& x) { return c10::toRealValueType(x.dtype()) == DType::Double; }

// Transform, HalfSpectrum and FromHalfSpectrum work on the last dimension, and do not normalize.
Value Transform(const Value& x, bool forward) {
  if (!forward) return Conj(Transform(Conj(x), true));
  return IsDouble(x) ? DoubleFft(x) : Fft("FFT", x, x.size(-1));
}

Value HalfSpectrum(const Value& x) {
  if (!IsDouble(x)) return Fft("RFFT", x, x.size(-1));
  return SliceDim(DoubleFft(Convert(x, DType::ComplexDouble)), -1, 0, x.size(-1) / 2 + 1);
}

Value FromHalfSpectrum(const Value& half, int64_t length) {
  if (!IsDouble(half)) return Fft("IRFFT", half, length) * length;
  Value mirrored = Reverse(Conj(SliceDim(half, -1, 1, (length + 1) / 2)), {half.rank() - 1});
  return Real(Transform(Concat({half, mirrored}, -1), false));
}

// A `normalization` of 0 leaves `x` as it is, 1 divides by sqrt(size), and 2 divides by the size.
Value Normalized(const Value& x, const Dims& sizes, int64_t normalization) {
  return normalization == 0 ? x : x * std::pow(Product(sizes), -0.5 * normalization);
}

Value ComplexToComplex(Value x, const Dims& dims, int64_t normalization, bool forward) {
  for (int64_t dim : dims) x = MoveDim(Transform(MoveDim(x, dim, -1), forward), -1, dim);
  return Normalized(x, Pick(x.shape(), dims), normalization);
}

Value RealToComplex(const Value& x, const Dims& dims, int64_t normalization, bool one_sided) {
  if (!one_sided) {
    return ComplexToComplex(Convert(x, c10::toComplexType(x.dtype())), dims, normalization, true);
  }
  int64_t last = dims.at(dims.size() - 1);
  Value half = MoveDim(HalfSpectrum(MoveDim(x, last, -1)), -1, last);
  return Normalized(ComplexToComplex(half, Leading(dims, 1), 0, true), Pick(x.shape(), dims),
                    normalization);
}

Value ComplexToReal(const Value& x, const Dims& dims, int64_t normalization, int64_t length) {
  int64_t last = dims.at(dims.size() - 1);
  Value half = ComplexToComplex(SliceDim(x, last, 0, length / 2 + 1), Leading(dims, 1), 0, false);
  Value real = MoveDim(FromHalfSpectrum(MoveDim(half, last, -1), length), -1, last);
  return Normalized(real, Pick(real.shape(), dims), normalization);
}

const Table kOps = {
    {"_fft_c2c", kComplexes, ComplexToComplex},
    {"_fft_r2c", kWideFloats, RealToComplex},
    {"_fft_c2r", kComplexes, ComplexToReal},
};

}  // namespace
}  // namespace torch_tpu::lower
