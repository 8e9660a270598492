#include "hlo/float8.h"

#include <cmath>

#include "hlo/elementwise.h"

namespace torch_tpu::hlo {
namespace {

// Of a float32.
constexpr int kMantissaBits = 23;
constexpr int kHalfMantissa = 1 << (kMantissaBits - 1);
constexpr int kNanExponent = 255;

// Ignores the sign, and rounds a tie up unless `x` is subnormal.
Value ToExponent(const Value& x) {
  Value bits = Bitcast(x, DType::Int);
  Value exponent = ShiftRightLogical(bits, kMantissaBits) & kNanExponent;
  Value mantissa = bits & (2 * kHalfMantissa - 1);
  Value rounds_up = Select(exponent > 0, mantissa >= kHalfMantissa, mantissa > kHalfMantissa);
  Value rounded = Minimum(exponent + Convert(rounds_up, DType::Int), kNanExponent);
  return Bitcast(Convert(rounded, DType::Byte), DType::Float8_e8m0fnu);
}

// XLA gives NaN for a number that is too large, as earlier releases of PyTorch did.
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
  // The top bit of the mantissa makes 2^-127 of the least exponent, and NaN of the greatest.
  Value is_extreme = Equal(exponent, 0) | Equal(exponent, kNanExponent);
  Value bits = exponent << kMantissaBits;
  return Bitcast(Select(is_extreme, bits | kHalfMantissa, bits), DType::Float);
}

}  // namespace torch_tpu::hlo
