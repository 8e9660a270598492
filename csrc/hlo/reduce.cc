#include "hlo/reduce.h"

#include "hlo/elementwise.h"
#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using syntax::Array;
using syntax::Fields;

Values Join(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Type> WithShape(const Values& values, const Dims& shape) {
  std::vector<Type> types;
  for (const Value& value : values) types.push_back({shape, value.dtype()});
  return types;
}

Values EmitReduction(std::string_view op, const Values& operands, const Values& initial,
                     const Dims& shape, const Attributes& attributes, const RegionBody& body) {
  Function& function = Function::Current();
  Region region = function.BuildRegion(WithShape(Join(operands, operands), {}), body);
  return function.Emit(op, Join(operands, initial), WithShape(operands, shape), attributes,
                       {region});
}

RegionBody OnPair(const Combine& combine) {
  return [combine](const Values& pair) { return Values{combine(pair[0], pair[1])}; };
}

Value ReduceOne(const Value& x, const Value& initial, const Dims& dims, KeepDims keep,
                const Combine& combine) {
  return Reduce({x}, {initial}, dims, OnPair(combine), keep)[0];
}

}  // namespace

Values Reduce(const Values& operands, const Values& initial, const Dims& dims,
              const RegionBody& body, KeepDims keep) {
  if (dims.empty()) return operands;
  Dims shape = operands.at(0).shape();
  Dims kept = Pick(shape, OtherDims(dims, std::ssize(shape)));
  TORCH_CHECK(kept.size() + dims.size() == shape.size(), "cannot reduce ", syntax::List(shape),
              " over ", syntax::List(dims));
  Values results = EmitReduction("stablehlo.reduce", operands, initial, kept,
                                 {Fields({{"dimensions", Array(dims)}}), dims}, body);
  if (keep == KeepDims::kNo) return results;
  for (int64_t dim : dims) shape[dim] = 1;
  for (Value& result : results) result = Reshape(result, shape);
  return results;
}

Value Sum(const Value& x, const Dims& dims, KeepDims keep) {
  return ReduceOne(x, Constant(0, x.dtype()), dims, keep, std::plus<>());
}

Value Mean(const Value& x, const Dims& dims, KeepDims keep) {
  return ExactDivide(Sum(x, dims, keep), Constant(Product(Pick(x.shape(), dims)), x.dtype()));
}

Value Prod(const Value& x, const Dims& dims, KeepDims keep) {
  return ReduceOne(x, Constant(1, x.dtype()), dims, keep, std::multiplies<>());
}

Value Max(const Value& x, const Dims& dims, KeepDims keep) {
  return ReduceOne(x, Lowest(x.dtype()), dims, keep, Maximum);
}

Value Min(const Value& x, const Dims& dims, KeepDims keep) {
  return ReduceOne(x, Highest(x.dtype()), dims, keep, Minimum);
}

Dims AllDims(const Value& x) { return Range(0, x.rank()); }

int64_t Window::Positions(size_t i, int64_t extent) const {
  int64_t slack = extent + low.at(i) + high.at(i) - ((sizes.at(i) - 1) * dilations.at(i) + 1);
  TORCH_CHECK(strides.at(i) > 0 && dilations[i] > 0, "strides and dilations must be positive");
  return slack < 0 ? 0 : slack / strides[i] + 1;
}

Window Window::Widened(int64_t rank) const {
  Dims ones(rank - sizes.size(), 1);
  Dims zeros(ones.size(), 0);
  return {hlo::Join(ones, sizes), hlo::Join(ones, strides), hlo::Join(ones, dilations),
          hlo::Join(zeros, low), hlo::Join(zeros, high)};
}

Values ReduceWindow(const Values& operands, const Values& initial, const Window& window,
                    const RegionBody& body) {
  Dims shape = operands.at(0).shape();
  Window full = window.Widened(std::ssize(shape));
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = full.Positions(i, shape[i]);
  return EmitReduction("stablehlo.reduce_window", operands, initial, shape,
                       {Fields({{"window_dimensions", Array(full.sizes)},
                                {"window_strides", Array(full.strides)},
                                {"window_dilations", Array(full.dilations)},
                                {"padding", syntax::Padding(full.low, full.high)}}),
                        full},
                       body);
}

Value ReduceWindow(const Value& x, const Value& initial, const Window& window,
                   const Combine& combine) {
  return ReduceWindow(Values{x}, {initial}, window, OnPair(combine))[0];
}

Value SelectAndScatter(const Value& x, const Value& updates, const Window& window,
                       const Combine& stays) {
  // A TPU needs two dimensions that the window does not slide over.
  if (x.rank() < std::ssize(window.sizes) + 2) {
    return Squeeze(SelectAndScatter(Unsqueeze(x, 0), Unsqueeze(updates, 0), window, stays), 0);
  }
  Window full = window.Widened(x.rank());
  return Emit("stablehlo.select_and_scatter", {x, updates, Constant(0, x.dtype())}, x.type,
              {Fields({{"window_dimensions", Array(full.sizes)},
                       {"window_strides", Array(full.strides)},
                       {"padding", syntax::Padding(full.low, full.high)}}),
               full},
              {CombineRegion(x.dtype(), stays), CombineRegion(x.dtype(), std::plus<>())});
}

Value Scan(const Value& x, const Value& initial, int64_t dim, const Combine& combine) {
  if (x.numel() <= 1) return x;
  // XLA recognizes this window as a scan, so it does not take quadratic time.
  Dims ones(x.rank(), 1);
  Dims zeros(x.rank(), 0);
  Window prefix{WithSize(ones, dim, x.size(dim)), ones, ones, WithSize(zeros, dim, x.size(dim) - 1),
                zeros};
  return ReduceWindow(x, initial, prefix, combine);
}

Value Cumsum(const Value& x, int64_t dim) {
  return Scan(x, Constant(0, x.dtype()), dim, std::plus<>());
}

Values SortBy(const Values& operands, int64_t dim, const RegionBody& before) {
  if (operands.at(0).numel() <= 1) return operands;
  dim = WrapDim(dim, operands[0].rank());
  std::vector<Type> elements;
  for (const Value& operand : operands) elements.insert(elements.end(), 2, {{}, operand.dtype()});
  Function& function = Function::Current();
  Region comparator = function.BuildRegion(elements, before);
  return function.Emit(
      "stablehlo.sort", operands, TypesOf(operands),
      {Fields({{"dimension", syntax::Integer(dim)}, {"is_stable", syntax::Boolean(true)}}), dim},
      {comparator});
}

Values Sort(const Values& operands, int64_t dim, const Combine& before) {
  return SortBy(operands, dim, OnPair(before));
}

Values TopK(const Value& x, int64_t k) {
  Dims shape = WithSize(x.shape(), -1, k);
  return Function::Current().Emit("chlo.top_k", {x}, {{shape, x.dtype()}, {shape, DType::Int}},
                                  {Fields({{"k", syntax::Integer(k)}})});
}

Values If(const Value& condition, const std::function<Values()>& if_true,
          const std::function<Values()>& if_false) {
  Function& function = Function::Current();
  std::vector<Type> types;
  auto branch = [&](const std::function<Values()>& body) {
    return function.BuildRegion({}, [&](const Values& /*none*/) {
      Values results = body();
      TORCH_CHECK(types.empty() || types == TypesOf(results), "two branches differ in their types");
      types = TypesOf(results);
      return results;
    });
  };
  std::vector<Region> regions = {branch(if_true), branch(if_false)};
  return function.Emit("stablehlo.if", {condition}, types, {}, regions);
}

bool IsPaddedLoop(const Instruction& instruction) {
  const auto* loop = std::any_cast<Loop>(&instruction.attributes.details);
  return loop && loop->takes_padding;
}

Values While(const Values& initial, const std::function<Value(const Values&)>& condition,
             const RegionBody& body, Loop loop) {
  Function& function = Function::Current();
  std::vector<Type> types = TypesOf(initial);
  Region test = function.BuildRegion(types, [&](const Values& s) { return Values{condition(s)}; });
  Region step = function.BuildRegion(types, [&](const Values& state) {
    Values next = body(state);
    TORCH_CHECK(TypesOf(next) == types, "a loop changes the types of its state");
    return next;
  });
  return function.Emit("stablehlo.while", initial, types, {.details = loop}, {test, step});
}

Values For(int64_t count, const Values& initial,
           const std::function<Values(const Value& i, const Values& state)>& body) {
  if (count <= 0) return initial;
  Values results = While(
      Join(initial, {Constant(0, DType::Int)}),
      [&](const Values& state) { return state.back() < count; },
      [&](const Values& state) {
        return Join(body(state.back(), {state.begin(), state.end() - 1}), {state.back() + 1});
      },
      {count});
  results.pop_back();
  return results;
}

}  // namespace torch_tpu::hlo
