#pragma once

#include "hlo/reduce.h"

// Matrix products, convolutions and optimization barriers.
namespace torch_tpu::hlo {

// How many bf16 passes a TPU spends on a float32 product: 1, 3 or 6.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

struct DotDims {
  Dims batch;
  Dims contracting;
};

// A general matrix product. The result has the batch dimensions, then the free dimensions of `a`,
// then those of `b`.
Value Dot(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims,
          DType result, Precision precision);

// The positions of the two non-spatial dimensions of a convolution's input, kernel or output. The
// other dimensions are spatial, in their order.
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

// Returns `x`, but keeps XLA from merging or moving computations across this point.
Value OptimizationBarrier(const Value& x);

}  // namespace torch_tpu::hlo
