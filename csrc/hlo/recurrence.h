// A loop along the first dimension of some arrays, like `jax.lax.scan`.
#pragma once

#include "hlo/reduce.h"

namespace torch_tpu::hlo {

// What one step of a recurrence returns, or the whole recurrence.
struct Stepped {
  Values state;
  Values outputs;
};

using RecurrenceStep =
    std::function<Stepped(const Value& position, const Values& state, const Values& elements)>;

// Calls `step` for each position of `sequences`, from the last one on if `reverse`. Returns the
// final state, and each output of the steps stacked by position. Arrays of other lengths and batch
// sizes can share the program, so `step` must not turn such a size into a constant.
Stepped Recur(const Values& initial, const Values& sequences, bool reverse,
              const RecurrenceStep& step);

}  // namespace torch_tpu::hlo
