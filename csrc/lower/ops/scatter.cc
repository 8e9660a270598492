// Writing and accumulating elements by index.

#include "lower/advanced_index.h"
#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// A function that scatters `updates` into `x`, at positions that were bound when it was made.
using Put = std::function<Value(const Value& x, const Value& updates, const Combine& combine)>;

// Sums of 16-bit floats are rounded once, at the end.
Value Accumulate(const Put& put, const Value& x, const Value& updates) {
  return Convert(put(Widen(x), Widen(updates), std::plus<>()), x.dtype());
}

Value PutReduced(const Put& put, Value x, const Value& updates, const std::string& reduction,
                 bool include_self) {
  bool is_product = reduction == "prod" || reduction == "multiply";
  if (!include_self) {
    Value identity = reduction == "amax"   ? Lowest(x.dtype())
                     : reduction == "amin" ? Highest(x.dtype())
                                           : Constant(is_product ? 1 : 0, x.dtype());
    x = put(x, identity, Overwrite);
  }
  if (is_product) return put(Widen(x), Widen(updates), std::multiplies<>());
  if (reduction == "amax" || reduction == "amin") {
    RequireDType(x.dtype(), kOrdered);
    return put(x, updates, reduction == "amax" ? Both<Maximum> : Both<Minimum>);
  }
  if (reduction != "mean") return Accumulate(put, x, updates);

  RequireDType(x.dtype(), kNumbers);
  Value counts = Constant(include_self, DType::Int, x.shape());
  counts = Maximum(put(counts, Constant(1, DType::Int), std::plus<>()), 1);
  Value sums = put(Widen(x), Widen(updates), std::plus<>());
  counts = Convert(counts, sums.dtype());
  if (!IsInteger(sums)) return sums / counts;
  return sums / counts - Convert(sums % counts < 0, sums.dtype());
}

// Returns a Put that works as torch.scatter does: `index` has an entry for every update.
Put AlongDim(const Value& self, int64_t dim, const Value& index) {
  if (index.numel() == 0) return [](const Value& x, const Value&, const Combine&) { return x; };
  Value positions = CheckedIndex(AtLeast1D(index), AtLeast1D(self).size(dim), Negative::kRejected,
                                 Check::Raises::kRuntimeError);
  return [=](const Value& x, Value updates, const Combine& combine) {
    int64_t rank = updates.rank();
    if (rank > 0) updates = Slice(updates, Dims(rank, 0), positions.shape(), Dims(rank, 1));
    return Reshape(PutAlong(AtLeast1D(x), dim, positions, updates, combine), x.shape());
  };
}

// Returns a Put that works as torch.index_add does: `index` has an entry for every slice of the
// updates.
Put BySlices(const Value& self, int64_t dim, const Value& index,
             Negative negative = Negative::kRejected) {
  TPU_REQUIRE(index.rank() <= 1);
  dim = WrapDim(dim, self.rank());
  Value positions = CheckedIndex(Flatten(index), AtLeast1D(self).size(dim), negative);
  return [=](const Value& x, const Value& updates, const Combine& combine) {
    return Reshape(Scatter(AtLeast1D(x), {dim}, {positions}, MoveDim(updates, dim, 0), combine),
                   x.shape());
  };
}

Value ScatterValues(const Value& x, int64_t dim, const Value& index, const Value& source) {
  return AlongDim(x, dim, index)(x, Convert(source, x.dtype(), Overflow::kRaise), Overwrite);
}

Value ScatterWith(const Value& x, int64_t dim, const Value& index, const Value& source,
                  const std::string& reduction) {
  return PutReduced(AlongDim(x, dim, index), x, Convert(source, x.dtype()), reduction, true);
}

Value IndexFill(const Value& x, int64_t dim, const Value& index, const Value& value) {
  TPU_REQUIRE(index.dtype() == DType::Long && value.rank() == 0);
  TPU_REQUIRE(IsComplex(x) || !IsComplex(value));
  return BySlices(x, dim, index, Negative::kWraps)(x, Convert(value, x.dtype(), Overflow::kRaise),
                                                   Overwrite);
}

Value IndexPut(const Value& x, const Values& entries, const Value& values, bool accumulate) {
  TPU_REQUIRE(values.dtype() == x.dtype());
  for (int64_t dim = 0; dim < std::ssize(entries); ++dim) {
    const Value& mask = entries[dim];
    if (!mask.defined() || !(IsBool(mask) || mask.dtype() == DType::Byte)) continue;
    // A mask gets here only if it is the sole index and the value is a scalar (see
    // Traits::selects_by_mask).
    Value chosen =
        BroadcastInDim(Convert(mask, DType::Bool), x.shape(), Range(dim, dim + mask.rank()));
    return Select(chosen, accumulate ? x + values : values, x);
  }
  AdvancedIndex index(x, entries);
  Dims order = index.ResultOrder();
  Value updates = Transpose(BroadcastTo(values, Pick(index.shape, order)), Inverse(order));
  Put put = [&](const Value& target, const Value& news, const Combine& combine) {
    return Scatter(target, index.dims, index.positions, news, combine);
  };
  return accumulate ? Accumulate(put, x, updates) : put(x, updates, Overwrite);
}

Value PutFlat(const Value& x, const Value& index, const Value& source, bool accumulate) {
  TPU_REQUIRE(index.dtype() == DType::Long && index.numel() == source.numel());
  return Reshape(IndexPut(Flatten(x), {Flatten(index)}, Flatten(source), accumulate), x.shape());
}

Value MaskedScatter(const Value& x, const Value& mask, const Value& source) {
  TPU_REQUIRE(IsBool(mask) && source.dtype() == x.dtype());
  Value chosen = Flatten(BroadcastTo(mask, x.shape()));
  Value ranks = Cumsum(Convert(chosen, IndexDType(x.numel())), 0);
  CheckRange(ranks, 0, source.numel(), "the mask has {} ones, more than the source has elements");
  return Reshape(Select(chosen, Take(Flatten(source), 0, ranks - 1), Flatten(x)), x.shape());
}

const Table kOps = {
    {"scatter.src scatter.value", kStorable, ScatterValues, {.forbids_overlap = true}},
    {"scatter.reduce scatter.value_reduce", kAll, ScatterWith, {.forbids_overlap = true}},
    {"scatter_add",
     kAll,
     [](Value x, int64_t dim, Value index, Value source) {
       return ScatterWith(x, dim, index, source, "sum");
     },
     {.forbids_overlap = true}},
    {"scatter_reduce.two",
     kAll,
     [](Value x, int64_t dim, Value index, Value source, std::string reduction, bool include_self) {
       return PutReduced(AlongDim(x, dim, index), x, source, reduction, include_self);
     },
     {.forbids_overlap = true}},
    {"index_add",
     kAll,
     [](Value x, int64_t dim, Value index, Value source, Factor alpha) {
       return Accumulate(BySlices(x, dim, index), x, alpha.Times(Widen(source)));
     },
     {.forbids_overlap = true, .meta_fails_on_empty_index = true}},
    {"index_copy",
     kStorable,
     [](Value x, int64_t dim, Value index, Value source) {
       return BySlices(x, dim, index)(x, source, Overwrite);
     },
     {.forbids_overlap = true}},
    {"index_reduce",
     kReals,
     [](Value x, int64_t dim, Value index, Value source, std::string reduction, bool include_self) {
       return Convert(PutReduced(BySlices(x, dim, index), x, source, reduction, include_self),
                      x.dtype());
     },
     {.meta_fails_on_empty_index = true}},
    {"index_fill_.int_Scalar index_fill_.int_Tensor", kAll, IndexFill, {.writes_expanded = true}},
    {"_index_put_impl_", kStorable, IndexPut, {.writes_expanded = true, .selects_by_mask = true}},
    {"put_", kAll, PutFlat, {.forbids_overlap = true}},
    {"masked_scatter_", kAll, MaskedScatter},
};

}  // namespace
}  // namespace torch_tpu::lower
