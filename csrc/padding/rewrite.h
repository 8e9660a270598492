#pragma once

#include "padding/dynamism.h"
#include "padding/padded.h"

namespace torch_tpu::padding {

// Emits a copy of `function` into the current function. The dimensions that `dynamism` marks are
// padded, and their sizes and the varying constants become parameters. The text then depends
// only on the buckets, unless an op has no padding rule.
std::vector<Padded> Rewrite(const Region& function, const Dynamism& dynamism,
                            const BucketOf& bucket_of, const AddTable& add_table,
                            const std::vector<Padded>& arguments);

}  // namespace torch_tpu::padding
