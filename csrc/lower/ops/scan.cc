// Running sums, products and extremes.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Cumprod(const Value& self, int64_t dim) {
  Value x = Terms(self);
  return Scan(x, Constant(1, x.dtype()), dim, std::multiplies<>());
}

// The running extreme, and the last position at which it was reached.
Values RunningExtreme(const Value& self, int64_t dim, const Value& worst, const Combine& better) {
  Value x = AtLeast1D(self);
  dim = WrapDim(dim, x.rank());
  Value extreme = Scan(x, worst, dim, better);
  Value reached = Select(Equal(x, extreme) | IsNan(x), Iota(x.shape(), dim), 0);
  Value position = Convert(Scan(reached, ZeroOf(reached), dim, Maximum), DType::Long);
  return {Reshape(extreme, self.shape()), Reshape(position, self.shape())};
}

// A scan by doubling, in log2(n) steps. The TPU compiler aborts on a Scan that combines with
// LogAddExp.
Value LogCumSumExp(const Value& self, int64_t dim) {
  Value x = Widen(AtLeast1D(self));
  for (int64_t reach = 1; reach < x.size(WrapDim(dim, x.rank())); reach *= 2) {
    x = LogAddExp(x, PadDim(x, Lowest(x.dtype()), dim, reach, -reach));
  }
  return Reshape(Convert(x, self.dtype()), self.shape());
}

const Table kOps = {
    {"cumsum", kAll, [](Value x, int64_t dim) { return Cumsum(Terms(x), dim); }},
    {"cumprod", kAll, Cumprod},
    {"cummax", kOrdered,
     [](Value x, int64_t dim) { return RunningExtreme(x, dim, Lowest(x.dtype()), Maximum); }},
    {"cummin", kOrdered,
     [](Value x, int64_t dim) { return RunningExtreme(x, dim, Highest(x.dtype()), Minimum); }},
    {"_logcumsumexp", kFloats, LogCumSumExp},
};

}  // namespace
}  // namespace torch_tpu::lower
