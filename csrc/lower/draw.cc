#include "lower/draw.h"

#include <cmath>
#include <numbers>

#include "lower/common.h"

namespace torch_tpu::lower {

Value DrawFraction(const Dims& shape, DType dtype, int digits) {
  int width = digits <= 32 ? 32 : 64;
  Value bits = DrawBits(shape, width == 32 ? DType::UInt32 : DType::UInt64);
  return Convert(ShiftRightLogical(bits, width - digits), dtype) * std::ldexp(1.0, -digits);
}

Value DrawOpenUniform(const Dims& shape, DType dtype) {
  // A TPU's double is a pair of floats, which holds 48 bits.
  int digits = dtype == DType::Double ? 47 : 23;
  return DrawFraction(shape, WideDType(dtype), digits) + std::ldexp(0.5, -digits);
}

Value DrawNormal(const Dims& shape, DType dtype) {
  if (!c10::isComplexType(dtype)) {
    return std::numbers::sqrt2 * ErfInv(2 * DrawOpenUniform(shape, dtype) - 1);
  }
  Value parts = DrawNormal(Join({2}, shape), c10::toRealValueType(dtype)) / std::numbers::sqrt2;
  return Complex(At(parts, 0, 0), At(parts, 0, 1));
}

Values WhileDrawing(Values initial, const std::function<Value(const Values&)>& condition,
                    const RegionBody& body) {
  // Each iteration has its own seed. Scrambling keeps that seed distinct from the seeds of nested
  // loops, and from the small seeds that people choose.
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  Context& context = *Context::Current();
  Value outer_seed = context.seed;
  initial.push_back(outer_seed + context.counter + context.draws);
  Values results = While(initial, condition, [&](Values state) {
    Value seed = (state.back() ^ ShiftRightLogical(state.back(), 29)) * kOddMultiplier + 1;
    state.pop_back();
    context.seed = seed;
    Values next = body(state);
    next.push_back(seed);
    return next;
  });
  context.seed = std::move(outer_seed);
  results.pop_back();
  return results;
}

}  // namespace torch_tpu::lower
