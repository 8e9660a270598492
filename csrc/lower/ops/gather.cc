// Reading elements by index.

#include "lower/advanced_index.h"
#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Embedding(const Value& table, const Value& index) {
  TPU_REQUIRE(table.rank() == 2);
  return Take(table, 0, CheckedIndex(index, table.size(0)));
}

Value IndexSelect(const Value& self, int64_t dim, const Value& index) {
  TPU_REQUIRE(index.rank() <= 1 && (self.rank() > 0 || index.numel() == 1));
  Value x = AtLeast1D(self);
  Value taken = Take(x, dim, CheckedIndex(Flatten(index), x.size(WrapDim(dim, x.rank()))));
  return self.rank() == 0 ? Reshape(taken, {}) : taken;
}

Value GatherAlong(const Value& self, int64_t dim, const Value& index) {
  Value x = AtLeast1D(self);
  return TakeAlong(x, dim,
                   CheckedIndex(AtLeast1D(index), x.size(dim), Negative::kRejected,
                                Check::Raises::kRuntimeError));
}

Value TakeFlat(const Value& x, const Value& index) {
  TPU_REQUIRE(index.dtype() == DType::Long);
  return Take(Flatten(x), 0, CheckedIndex(index, x.numel(), Negative::kWraps));
}

Value Index(const Value& x, const Values& entries) {
  AdvancedIndex index(x, entries);
  return Transpose(Gather(x, index.dims, index.positions), index.ResultOrder());
}

Value NonzeroStatic(const Value& x, int64_t size, int64_t fill) {
  TPU_REQUIRE(size >= 0);
  if (x.rank() == 0 || x.numel() == 0) return Constant(fill, DType::Long, {size, x.rank()});
  Value flat = TruePositions(Flatten(Convert(x, DType::Bool)), size);
  Values coordinates;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    Value coordinate = flat / Product(Trailing(x.shape(), x.rank() - dim - 1)) % x.size(dim);
    coordinates.push_back(Select(flat < 0, fill, Convert(coordinate, DType::Long)));
  }
  return Stack(coordinates, 1);
}

const Table kOps = {
    {"embedding", kStorable, Embedding}, {"index_select", kStorable, IndexSelect},
    {"gather", kStorable, GatherAlong},  {"take", kAll, TakeFlat},
    {"index.Tensor", kStorable, Index},  {"nonzero_static", kAll, NonzeroStatic},
};

}  // namespace
}  // namespace torch_tpu::lower
