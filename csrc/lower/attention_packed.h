#pragma once

#include "lower/attention.h"

// The attention of `varlen_attn`. Sequences of different lengths follow one another in arrays of
// [token, head, width]. With a table, the keys and values are [page, token, head, width].
namespace torch_tpu::lower {

struct Packing {
  // Where each sequence begins, and where the last one ends. Pages need no `key_offsets`.
  Value query_offsets;
  Optional key_offsets;
  // How many keys each sequence has so far, if its keys are in a cache.
  Optional used_keys;
  // The pages of each sequence, in order.
  Optional table;
  // How many keys a query sees before and after its own, or a negative number for all. The last
  // query of a sequence is at its last key.
  int64_t left, right;
  double dropout;
  Value seed;
};

// Returns the output and the log-sum-exp, as [token, head]. Checks the offsets and the table.
Values AttendPacked(const Attention& whole, const Packing& packing);
Values PackedGradients(const Attention& whole, const Packing& packing, const Upstream& upstream);

}  // namespace torch_tpu::lower
