#pragma once

#include "lower/attention.h"

// The attention of `flex_attention`, which visits only the blocks of scores that a mask lists.
namespace torch_tpu::lower {

// For each row of blocks, the first `counts` of its `columns`. They are [batch, head, row] and
// [batch, head, row, column], where the batch and the heads may have size 1.
struct BlockList {
  Value counts, columns;
};

// The user's functions. `positions` are four int32 vectors: the batch entries, the heads, the
// queries and the keys of a tile.
struct FlexFunctions {
  // Returns the tile's modified scores, and its mask.
  std::function<Values(const Value& products, const Values& positions, Values& extras)> modify;
  std::function<Value(const Value& products, const Value& grad, const Values& positions,
                      Values& extras)>
      differentiate;
};

struct FlexMasking {
  int64_t block_height, block_width;
  // The mask function applies only to the partial blocks.
  BlockList partial;
  std::optional<BlockList> full;
  FlexFunctions functions;
};

Attended AttendFlex(const Attention& whole, const FlexMasking& masking, Values& extras);
Values FlexGradients(const Attention& whole, const FlexMasking& masking, const Upstream& upstream,
                     Values& extras);

}  // namespace torch_tpu::lower
