#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::sharding {

// An op as an einsum: dimensions with the same factor go together, so that splitting them alike
// gives each chip a part of the work. Splitting a factor that the result lacks leaves partial
// results, which the chips have to reduce.
struct Factors {
  // The factor of a dimension that each chip needs whole.
  static constexpr int64_t kWhole = -1;

  enum class Kind : uint8_t {
    // XLA partitions the op well by itself, from the shardings around it.
    kPlain,
    // XLA is told only of operands that have to move.
    kSimple,
    // XLA is told of all operands and results, because some of its own ways fail or are wrong.
    kFragile,
    // The rest have several ways to go, of very different cost, so XLA is told which to take.
    kProduct,
    kGather,
    kScatter,
  };

  bool is_constrained() const { return kind >= Kind::kFragile; }

  Kind kind = Kind::kPlain;
  // The factor of each dimension, for each operand, and for the first result.
  std::vector<Dims> operands;
  Dims result;
  // Whether a reduced factor has to be split over all chips or over none.
  bool reduces_over_all = false;
};

Factors FactorsOf(const hlo::Instruction& instruction);

}  // namespace torch_tpu::sharding
