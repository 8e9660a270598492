#pragma once

#include "hlo/reduce.h"

// Products, convolutions and the other ops that XLA implements as a whole.
namespace torch_tpu::hlo {

// How many bf16 passes a TPU spends on a float32 product: 1, 3 or 6.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

struct DotDims {
  Dims batch;
  Dims contracting;
};

// The result has the batch dimensions, then the free ones of `a`, then those of `b`.
Value Dot(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims,
          DType result, Precision precision);

// Where a convolution finds the two dimensions that are not spatial. The rest keep their order.
struct ConvDims {
  int64_t batch;    // For a kernel: the output features.
  int64_t feature;  // For a kernel: the input features.

  Dims Spatial(int64_t rank) const { return OtherDims({batch, feature}, rank); }
};

struct Convolution {
  ConvDims input, kernel, output;
  Window window;
  Dims input_dilations;
  int64_t feature_groups = 1;
  int64_t batch_groups = 1;
};

Value Convolve(const Value& x, const Value& kernel, const Convolution& convolution, DType result,
               Precision precision);

// Uniform bits from the Philox stream that the two uint64 scalars select.
Value RandomBits(const Value& seed, const Value& counter, const Type& type);

// Keeps XLA from merging or moving computations across it.
Value OptimizationBarrier(const Value& x);

}  // namespace torch_tpu::hlo
