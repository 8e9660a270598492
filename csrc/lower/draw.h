#pragma once

#include "lower/op.h"

// The basic random distributions, from which the others are made. 16-bit floats are drawn as
// float32.
namespace torch_tpu::lower {

// Draws uniformly from the multiples of 2^-digits in [0, 1).
Value DrawFraction(const Dims& shape, DType dtype, int digits);
// Draws uniformly from the open interval (0, 1), so that the logarithm is finite and not zero.
Value DrawOpenUniform(const Dims& shape, DType dtype);
Value DrawNormal(const Dims& shape, DType dtype);

// Like While, but `body` draws fresh random numbers in every iteration.
Values WhileDrawing(Values initial, const std::function<Value(const Values&)>& condition,
                    const RegionBody& body);

}  // namespace torch_tpu::lower
