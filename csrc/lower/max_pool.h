#pragma once

#include "lower/common.h"

// Helpers that all kinds of max pooling share. A position is a flat index into the last `count`
// dimensions.
namespace torch_tpu::lower {

Value PlanePositions(const Value& x, int64_t count);

// Whether the earlier element `a` stays the maximum against the later `b`. As on the CPU, the last
// NaN wins.
Value StaysMaximum(const Value& a, const Value& b);
// A reduction body that gets two (element, position) pairs, and returns the pair of the maximum.
Values KeepMaximum(const Values& pairs);

Value SpreadToPositions(const Value& grad, const Value& positions, const Dims& shape, int64_t count,
                        const Combine& combine = std::plus<>());

}  // namespace torch_tpu::lower
