#pragma once

#include "hlo/shape.h"

// Ops that take a region: reductions, windows, sorts, branches and loops.
namespace torch_tpu::hlo {

enum class KeepDims : bool { kNo, kYes };
constexpr KeepDims kKeepDims = KeepDims::kYes;

// Reduces several operands together. `body` gets one element of each operand, then a second element
// of each, and combines the two sets. `initial` must be the identity of `body`.
Values Reduce(const Values& operands, const Values& initial, const Dims& dims,
              const RegionBody& body, KeepDims keep = KeepDims::kNo);
Value Sum(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Mean(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Prod(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Max(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Min(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Dims AllDims(const Value& x);

// A sliding window. Each field has one entry per dimension that the window slides over, and `low`
// and `high` are the padding.
struct Window {
  Dims sizes;
  Dims strides;
  Dims dilations;
  Dims low;
  Dims high;

  // Returns how many positions the window takes along its dimension `i`, for an input of `extent`
  // elements.
  int64_t Positions(size_t i, int64_t extent) const;
  // Returns this window extended to `rank` dimensions, with size 1 in the new leading ones.
  Window Widened(int64_t rank) const;
};

// Reduces the elements under each position of a window that slides over the last dimensions.
Values ReduceWindow(const Values& operands, const Values& initial, const Window& window,
                    const RegionBody& body);
Value ReduceWindow(const Value& x, const Value& initial, const Window& window,
                   const Combine& combine);
// Adds each element of `updates` at the element of `x` that its window selects, as in the gradient
// of max pooling. `stays(earlier, later)` says whether the earlier element remains selected. It
// must be true if `later` is Lowest.
Value SelectAndScatter(const Value& x, const Value& updates, const Window& window,
                       const Combine& stays);
// An inclusive scan along `dim`. With addition, [1, 2, 3] gives [1, 3, 6].
Value Scan(const Value& x, const Value& initial, int64_t dim, const Combine& combine);
Value Cumsum(const Value& x, int64_t dim);

// Sorts all operands stably, with the first operand as the key. `before` compares two keys.
Values Sort(const Values& operands, int64_t dim, const Combine& before);
// Like Sort, but `before` gets two elements of the first operand, two of the second, and so on.
Values SortBy(const Values& operands, int64_t dim, const RegionBody& before);
// Returns the k greatest elements along the last dimension, and their int32 positions.
Values TopK(const Value& x, int64_t k);

Values If(const Value& condition, const std::function<Values()>& if_true,
          const std::function<Values()>& if_false);
// The details of a loop.
struct Loop {
  // A lower bound on the number of iterations. Only FLOP estimates use it.
  int64_t least_rounds = 1;
  // Whether the body is padded as the function around it is. That suits a body with no constant
  // that follows from a size. Any other loop gets its operands cropped.
  bool takes_padding = false;
};

// Returns whether the instruction is a loop whose body is padded.
bool IsPaddedLoop(const Instruction& instruction);

Values While(const Values& initial, const std::function<Value(const Values&)>& condition,
             const RegionBody& body, Loop loop = {});
// Runs `body` for i = 0 to count - 1, where i is an int32.
Values For(int64_t count, const Values& initial,
           const std::function<Values(const Value& i, const Values& state)>& body);

}  // namespace torch_tpu::hlo
