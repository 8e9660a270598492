#pragma once

#include "base/sharding.h"
#include "sharding/factors.h"

namespace torch_tpu::sharding {

// What is known of a value when an op that reads it is partitioned.
struct Placed {
  Sharding sharding;
  // What it costs to move the value. A broadcast costs only as much as its source. Constants and
  // ranges count as broadcasts.
  int64_t bytes = 0;
  bool is_broadcast = false;
  // The shape that the value had before it was reshaped, in which a batch is still a dimension.
  Dims first_shape;
};

// How one op is divided among the chips.
struct Strategy {
  // The shardings that the op needs, and the one that it computes its result in.
  std::vector<Sharding> operands;
  Sharding computed;
  // The sharding that the result is given afterwards.
  Sharding result;
  // Whether the chips each have a part of a batch, and add up their partial results.
  bool sums_over_rows = false;
};

// Splits, along each sub-axis, the factor that moves the fewest bytes. For the few rows of a
// decoded token, that leaves the weights where they are, as tensor parallelism does.
//
// While a model trains, products keep the batch split by rows and gather the weights, as FSDP does.
// A choice by bytes would differ from product to product, and the saved activations would have to
// move back and forth.
Strategy ChooseStrategy(const hlo::Instruction& instruction, const Factors& factors,
                        const std::vector<Placed>& operands, bool trains);

}  // namespace torch_tpu::sharding
