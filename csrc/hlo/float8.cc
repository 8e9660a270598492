#include "hlo/float8.h"

#include <cmath>

#include "hlo/elementwise.h"

namespace torch_tpu::hlo {
namespace {

// The bit layout of a float32.
constexpr int kMantissaBits = 23;
constexpr int kHalfMantissa = 1 << (kMantissaBits - 1);
constexpr int kNanExponent = 255;

// Rounds a float32 to float8_e8m0fnu. It ignores the sign, and rounds a tie up unless `x` is
// subnormal.
Value ToExponent(const Value& x) {
  Value bits = Bitcast(x, DType::Int);
  Value exponent = ShiftRightLogical(bits, kMantissaBits) & kNanExponent;
  Value mantissa = bits & (2 * kHalfMantissa - 1);
  Value rounds_up = Select(exponent > 0, mantissa >= kHalfMantissa, mantissa > kHalfMantissa);
  Value rounded = Minimum(exponent + Convert(rounds_up, DType::Int), kNanExponent);
  return Bitcast(Convert(rounded, DType::Byte), DType::Float8_e8m0fnu);
}

// Saturates `x` to the range of float8_e4m3fn if this release of PyTorch does. XLA gives NaN on
// overflow, as earlier releases of PyTorch did.
Value WithinE4m3(const Value& x) {
  float largest = c10::Float8_e4m3fn(std::numeric_limits<float>::infinity());
  return std::isnan(largest) ? x : Clamp(x, -largest, largest);
}

}  // namespace

Value ToFloat8(const Value& x, DType dtype) {
  if (dtype == DType::Float8_e8m0fnu) return ToExponent(x);
  return Emit("stablehlo.convert", {dtype == DType::Float8_e4m3fn ? WithinE4m3(x) : x},
              {x.shape(), dtype}, {.details = Elementwise{}});
}

Value ExponentToFloat(const Value& x) {
  Value exponent = Convert(Bitcast(x, DType::Byte), DType::Int);
  // Exponent 0 means 2^-127 and exponent 255 means NaN. In float32, both need the top bit of the
  // mantissa set.
  Value is_extreme = Equal(exponent, 0) | Equal(exponent, kNanExponent);
  Value bits = exponent << kMantissaBits;
  return Bitcast(Select(is_extreme, bits | kHalfMantissa, bits), DType::Float);
}

}  // namespace torch_tpu::hlo
