// Padded values, and the helpers from which the padding rules are built. A position is an index
// into the exact array, and a slot is an index into the padded one.
#pragma once

#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

using namespace hlo;  // NOLINT(google-build-using-namespace)

// An array with padding. The shape of `value` is the layout's bounds, and the padding may hold
// anything.
struct Padded {
  Value value;
  Layout layout;
  // The index of the argument that this array grows from, as a KV cache does under `cat`, or -1.
  // The array could reuse that argument's buffer.
  int extends = -1;
};

// Adds a parameter to the current function, which is given this row-major array at every call.
using AddTable = std::function<Value(const Type& type, const void* bytes)>;

// Returns `number` as an int32 runtime scalar, which keeps it out of the program's text.
Value RuntimeInt(int64_t number);

// Both return a vector with one element per slot. Positions gives the position that the slot holds,
// and IsFilled whether it holds an element rather than padding.
Value Positions(const Axis& axis);
Value IsFilled(const Axis& axis);
// Maps int32 positions, of any shape, to their slots. It is the inverse of Positions.
Value Slots(const Axis& axis, const Value& positions);

// Sets the padding of these dimensions to the scalar `fill`.
Value Masked(const Padded& x, const Dims& dims, const Value& fill);

// These return the same elements in another layout. Compacted moves the padding of `dim` to its
// end, and Cropped removes it.
Padded Arranged(Padded x, int64_t dim, const Axis& axis);
Padded Arranged(Padded x, const Layout& layout);
Padded Compacted(const Padded& x, int64_t dim);
Padded Cropped(const Padded& x, int64_t dim);
// Gives dimension `a_dim` of `a` and `b_dim` of `b` the same axis, if possible without moving any
// element. AlignAll does so for every dimension of every value.
void Align(Padded& a, int64_t a_dim, Padded& b, int64_t b_dim);
void AlignAll(std::vector<Padded>& values);

// The functions below require dimension `dim` to be compact.

// Crops or pads the end of `dim`, so that it has `bound` slots.
Value Resized(const Value& x, int64_t dim, int64_t bound);
// Returns the slice of `x` from `start` on, laid out as `axis`. The slice's elements must lie
// within `x`, but its padding need not.
Value SliceAt(const Value& x, int64_t dim, const Value& start, const Axis& axis);
// Returns `x` with the elements of `part`, which is laid out as `axis`, written from `start` on.
Value UpdateAt(const Value& x, int64_t dim, const Value& start, const Value& part,
               const Axis& axis);
// Returns `x` with the first `count` elements of `part` written from `start` on. Elements that fall
// off either end of `x` are dropped.
Value UpdateAt(const Value& x, int64_t dim, const Value& start, const Value& part,
               const Value& count);

}  // namespace torch_tpu::padding
