// Reductions. Those with a meta function get their result's shape and dtype from it.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

using MaybeDims = std::optional<Dims>;

Value Average(const Value& x, const MaybeDims& over) {
  return Mean(Terms(x), ReducedDims(x, over));
}

// For `all` and `any`, an empty list reduces nothing.
Dims ListedDims(const Value& x, const MaybeDims& dims) {
  return dims && dims->empty() ? Dims{} : ReducedDims(x, dims);
}

Value NonEmpty(const Value& x) {
  TPU_REQUIRE(x.numel() > 0);
  return x;
}

enum class Extreme : bool { kLeast, kGreatest };

// Returns the maximum or minimum along `dim`, and its first position. A NaN wins over any number.
template <Extreme kExtreme>
Values FindExtreme(const Value& self, int64_t dim) {
  Value x = AtLeast1D(self);
  dim = WrapDim(dim, x.rank());
  DType index = IndexDType(x.size(dim));
  Value worst = kExtreme == Extreme::kGreatest ? Lowest(x.dtype()) : Highest(x.dtype());
  return Reduce({x, Iota(x.shape(), dim, index)}, {worst, Highest(index)}, {dim},
                [](const Values& v) -> Values {
                  const Value &a = v[0], &b = v[2];
                  Value better = kExtreme == Extreme::kGreatest ? a > b : a < b;
                  Value tied = Equal(a, b) | (IsNan(a) & IsNan(b));
                  Value first = Select(tied, v[1] < v[3], better | IsNan(a));
                  return {Select(first, a, b), Select(first, v[1], v[3])};
                });
}

template <Extreme kExtreme>
Value FindPosition(const Value& x, std::optional<int64_t> dim) {
  return FindExtreme<kExtreme>(dim ? x : Flatten(x), dim.value_or(0))[1];
}

Values MinAndMax(const Value& x, std::optional<int64_t> dim) {
  Dims dims = ReducedDims(x, dim ? Dims{*dim} : Dims{});
  return {Min(x, dims), Max(x, dims)};
}

Values VarianceAndMean(const Value& self, const MaybeDims& over, std::optional<double> correction,
                       bool keep) {
  Value x = Widen(self);
  Dims dims = ReducedDims(x, over);
  double freedom = static_cast<double>(Product(Pick(x.shape(), dims))) - correction.value_or(1);
  if (freedom <= 0) {
    TORCH_WARN(Context::Current()->op_name,
               "(): degrees of freedom is <= 0. Reduce more elements, or lower `correction`.");
  }
  Value mean = StableMean(x, dims);
  // Subtracting the mean again removes the rounding error of the first mean. The CPU gets the same
  // accuracy by computing in double precision.
  Value centered = x - mean;
  centered = centered - Mean(centered, dims, kKeepDims);
  Value variance = Sum(SquaredAbs(centered), dims, KeepDims{keep}) / std::max(freedom, 0.0);
  return {variance, Reshape(mean, variance.shape())};
}

enum class Spread : bool { kVariance, kDeviation };

template <Spread kSpread>
Values SpreadAndMean(const Value& x, const MaybeDims& dims, std::optional<double> correction,
                     bool keep) {
  Values moments = VarianceAndMean(x, dims, correction, keep);
  Value spread = kSpread == Spread::kDeviation ? Sqrt(moments[0]) : moments[0];
  return {Convert(spread, c10::toRealValueType(x.dtype())), Convert(moments[1], x.dtype())};
}

template <Spread kSpread>
Value SpreadAlone(const Value& x, const MaybeDims& dims, std::optional<double> correction,
                  bool keep) {
  return SpreadAndMean<kSpread>(x, dims, correction, keep)[0];
}

Value VectorNorm(const Value& self, std::optional<double> order, const MaybeDims& dims) {
  DType real = WideDType(ResultType().dtype);
  Value x = Convert(self, IsComplex(self) ? c10::toComplexType(real) : real);
  return Norm(x, order.value_or(2), ReducedDims(x, dims));
}

Value NanSum(const Value& x, const MaybeDims& dims, bool keep, std::optional<DType> dtype) {
  DType result = dtype.value_or(IsInteger(x) || IsBool(x) ? DType::Long : x.dtype());
  Value terms = Widen(Convert(Select(IsNan(x), 0, x), result));
  return Convert(Sum(terms, ReducedDims(x, dims), KeepDims{keep}), result);
}

Value CountNonzero(const Value& x, const Dims& dims) {
  return Convert(Sum(Convert(Truth(x), IndexDType(x.numel())), ReducedDims(x, dims)), DType::Long);
}

Value ProductOfAll(const Value& x, std::optional<DType> dtype) {
  DType result = dtype.value_or(IsInteger(x) || IsBool(x) ? DType::Long : x.dtype());
  return Convert(Prod(Widen(Convert(x, result)), AllDims(x)), result);
}

Value XorOfBits(const Value& x, const Dims& dims) {
  Value bits = Bitcast(Convert(x, IsFloat(x) ? DType::Double : DType::Long), DType::UInt64);
  return Reduce({bits}, {ZeroOf(bits)}, ReducedDims(x, dims),
                [](const Values& v) { return Values{v[0] ^ v[1]}; })[0];
}

const Table kOps = {
    {"sum.dim_IntList", kAll,
     [](Value x, MaybeDims dims) { return Sum(Terms(x), ReducedDims(x, dims)); }},
    {"mean.dim", kAll, Average},
    {"prod.dim_int", kAll,
     [](Value x, int64_t dim) { return Prod(Terms(x), ReducedDims(x, Dims{dim})); }},
    {"prod", kAll, ProductOfAll},
    {"nansum", kOrdered, NanSum},
    {"count_nonzero.dim_IntList", kAll, CountNonzero},
    {"all", kAll, [](Value x) { return Min(Truth(x), AllDims(x)); }},
    {"any", kAll, [](Value x) { return Max(Truth(x), AllDims(x)); }},
    {"all.dim", kAll,
     [](Value x, int64_t dim) { return Min(Truth(x), ReducedDims(x, Dims{dim})); }},
    {"any.dim", kAll,
     [](Value x, int64_t dim) { return Max(Truth(x), ReducedDims(x, Dims{dim})); }},
    {"all.dims", kAll, [](Value x, MaybeDims dims) { return Min(Truth(x), ListedDims(x, dims)); }},
    {"any.dims", kAll, [](Value x, MaybeDims dims) { return Max(Truth(x), ListedDims(x, dims)); }},

    {"amax", kOrdered, [](Value x, Dims dims) { return Max(x, ReducedDims(x, dims)); }},
    {"amin", kOrdered, [](Value x, Dims dims) { return Min(x, ReducedDims(x, dims)); }},
    {"aminmax", kOrdered, MinAndMax},
    {"max", kOrdered, [](Value x) { return Max(NonEmpty(x), AllDims(x)); }},
    {"min", kOrdered, [](Value x) { return Min(NonEmpty(x), AllDims(x)); }},
    {"max.dim", kOrdered, FindExtreme<Extreme::kGreatest>},
    {"min.dim", kOrdered, FindExtreme<Extreme::kLeast>},
    {"argmax", kReals, FindPosition<Extreme::kGreatest>},
    {"argmin", kReals, FindPosition<Extreme::kLeast>},

    {"var.correction", kInexact, SpreadAlone<Spread::kVariance>},
    {"std.correction", kInexact, SpreadAlone<Spread::kDeviation>},
    {"var_mean.correction", kInexact, SpreadAndMean<Spread::kVariance>},
    {"std_mean.correction", kInexact, SpreadAndMean<Spread::kDeviation>},
    {"linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", kInexact, VectorNorm},
    {"hash_tensor", kOrdered, XorOfBits},
};

}  // namespace
}  // namespace torch_tpu::lower
