// The time that XLA takes to compile a concatenation grows with the square of its operands. So a
// `cat` of many tensors is recorded in groups, and `stack` too, which calls `cat`. So is a `cat`
// of a loop's results for segments, whose number and sizes change with every batch.
#pragma once

#include "trace/overload.h"

namespace torch_tpu::dispatch {

// If the `cat` at the top of `stack` has such a list, replaces that by a short list which gives the
// same result.
void ShortenList(const trace::Overload& overload, trace::Stack& stack);

}  // namespace torch_tpu::dispatch
