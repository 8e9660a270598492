#pragma once

#include "hlo/shape.h"

// Ops that take a region: reductions, windows, sorts, branches and loops.
namespace torch_tpu::hlo {

enum class KeepDims : bool { kNo, kYes };
constexpr KeepDims kKeepDims = KeepDims::kYes;

// `body` gets one element of each operand, then another of each. `initial` must be its identity.
Values Reduce(const Values& operands, const Values& initial, const Dims& dims,
              const RegionBody& body, KeepDims keep = KeepDims::kNo);
Value Sum(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Mean(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Prod(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Max(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Value Min(const Value& x, const Dims& dims, KeepDims keep = KeepDims::kNo);
Dims AllDims(const Value& x);

// One entry per dimension that the window slides over.
struct Window {
  Dims sizes;
  Dims strides;
  Dims dilations;
  Dims low;
  Dims high;

  // The number of positions along dimension `i`, if the input there has `extent` elements.
  int64_t Positions(size_t i, int64_t extent) const;
  // The same window on the last dimensions of a value of this rank.
  Window Widened(int64_t rank) const;
};

// The window slides over the last dimensions.
Values ReduceWindow(const Values& operands, const Values& initial, const Window& window,
                    const RegionBody& body);
Value ReduceWindow(const Value& x, const Value& initial, const Window& window,
                   const Combine& combine);
// Adds each of `updates` to the element that its window selects. `stays` says whether an earlier
// element is still the selected one, given a later, and must hold if the later is Lowest.
Value SelectAndScatter(const Value& x, const Value& updates, const Window& window,
                       const Combine& stays);
// The running combination along `dim`.
Value Scan(const Value& x, const Value& initial, int64_t dim, const Combine& combine);
Value Cumsum(const Value& x, int64_t dim);

// Sorts all operands by the first, stably. `before` compares two of its elements.
Values Sort(const Values& operands, int64_t dim, const Combine& before);
// The same, where `before` gets two elements of the first operand, two of the second, and so on.
Values SortBy(const Values& operands, int64_t dim, const RegionBody& before);
// The k greatest along the last dimension, and their int32 positions.
Values TopK(const Value& x, int64_t k);

Values If(const Value& condition, const std::function<Values()>& if_true,
          const std::function<Values()>& if_false);
// The details of a loop: how often it is known to go round, at the least. Only estimates use it.
struct Rounds {
  int64_t least = 1;
};

Values While(const Values& initial, const std::function<Value(const Values&)>& condition,
             const RegionBody& body, Rounds rounds = {});
// Runs `body` for i = 0 to count - 1, where i is an int32.
Values For(int64_t count, const Values& initial,
           const std::function<Values(const Value& i, const Values& state)>& body);

}  // namespace torch_tpu::hlo
