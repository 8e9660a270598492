#pragma once

#include "lower/op.h"

// The distributions that the others are made from. 16-bit floats are drawn as float32.
namespace torch_tpu::lower {

// A multiple of 2^-digits in [0, 1).
Value DrawFraction(const Dims& shape, DType dtype, int digits);
// In (0, 1), so that its logarithm is finite and not zero.
Value DrawOpenUniform(const Dims& shape, DType dtype);
Value DrawNormal(const Dims& shape, DType dtype);

// A While whose body draws new numbers in every round.
Values WhileDrawing(Values initial, const std::function<Value(const Values&)>& condition,
                    const RegionBody& body);

}  // namespace torch_tpu::lower
