// Padded values, and the steps from which the rules are made.
#pragma once

#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "padding/layout.h"

namespace torch_tpu::padding {

using namespace hlo;  // NOLINT(google-build-using-namespace)

// `value` has the layout's bounds as its shape, and its padding may hold anything.
struct Padded {
  Value value;
  Layout layout;
  // The argument that this continues, and whose buffer it could take over, or -1.
  int extends = -1;
};

// An int32 that reaches the program when it runs.
Value RuntimeInt(int64_t number);

// Vectors with an element for each slot: the position that it holds, and whether it holds any.
Value Positions(const Axis& axis);
Value IsFilled(const Axis& axis);
// The inverse of Positions, for int32 positions of any shape.
Value Slots(const Axis& axis, const Value& positions);

// Sets the padding of these dimensions to the scalar `fill`.
Value Masked(const Padded& x, const Dims& dims, const Value& fill);

// The same elements in another layout.
Padded Arranged(Padded x, int64_t dim, const Axis& axis);
Padded Arranged(Padded x, const Layout& layout);
Padded Compacted(const Padded& x, int64_t dim);
Padded Cropped(const Padded& x, int64_t dim);
// Gives one dimension of each value the same axis, if possible with no element moved.
void Align(Padded& a, int64_t a_dim, Padded& b, int64_t b_dim);
void AlignAll(std::vector<Padded>& values);

// The rest take compact dimensions.

// Crops or pads at the end.
Value Resized(const Value& x, int64_t dim, int64_t bound);
// The slots of `x` from `start` on that `axis` needs. Its elements must all lie in `x`.
Value Excerpt(const Value& x, int64_t dim, const Value& start, const Axis& axis);
// The inverse: `x`, with the elements of `part` from `start` on.
Value Overlaid(const Value& x, int64_t dim, const Value& start, const Value& part,
               const Axis& axis);
// The same for the first `count` of them, which may stick out of `x` at either end.
Value Overlaid(const Value& x, int64_t dim, const Value& start, const Value& part,
               const Value& count);

}  // namespace torch_tpu::padding
