#pragma once

#include "lower/common.h"

// What all kinds of max pooling share. Positions count within the last `count` dimensions.
namespace torch_tpu::lower {

Value PlanePositions(const Value& x, int64_t count);

// Whether the earlier element `a` stays the maximum. As on the CPU, the last NaN wins.
Value StaysMaximum(const Value& a, const Value& b);
// Reduces two pairs of an element and its position to one.
Values KeepMaximum(const Values& pairs);

Value SpreadToPositions(const Value& grad, const Value& positions, const Dims& shape, int64_t count,
                        const Combine& combine = std::plus<>());

}  // namespace torch_tpu::lower
