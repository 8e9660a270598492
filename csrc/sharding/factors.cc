#include "sharding/factors.h"

#include <algorithm>
#include <map>

#include "hlo/linear.h"

namespace torch_tpu::sharding {
namespace {

using hlo::Instruction;
using hlo::Join;
using hlo::OtherDims;
using hlo::Pick;
using hlo::Value;

template <typename T>
const T& DetailsOf(const Instruction& instruction) {
  return std::any_cast<const T&>(instruction.attributes.details);
}

Dims WholeDims(const Value& x) { return Dims(x.rank(), Factors::kWhole); }

// For elementwise ops, and for all that keep their dimensions in place, such as slices and windows.
Factors ByPosition(const Instruction& instruction) {
  int64_t rank = instruction.results[0].rank();
  Factors factors{.result = Range(0, rank)};
  if (instruction.attributes.details.type() == typeid(hlo::Elementwise)) {
    factors.kind = Factors::Kind::kSimple;
  }
  for (const Value& operand : instruction.operands) {
    Dims& dims = factors.operands.emplace_back(Range(0, std::min(operand.rank(), rank)));
    dims.resize(operand.rank(), Factors::kWhole);
  }
  return factors;
}

// For ops that work along some dimensions, which each chip then needs whole.
Factors Along(const Instruction& instruction, const Dims& whole,
              Factors::Kind kind = Factors::Kind::kFragile) {
  Factors factors = ByPosition(instruction);
  factors.kind = kind;
  for (Dims& dims : factors.operands) {
    std::ranges::replace_if(
        dims, [&](int64_t dim) { return hlo::Contains(whole, dim); }, Factors::kWhole);
  }
  return factors;
}

Factors OfConcatenate(const Instruction& concatenate) {
  return Along(concatenate, {DetailsOf<int64_t>(concatenate)}, Factors::Kind::kSimple);
}

// XLA moves the edges between neighbouring chips if the window's place is a constant. Otherwise it
// needs the cut dimensions whole.
Factors OfDynamicSlice(const Instruction& slice) {
  Dims dims = hlo::AllDims(slice.results[0]);
  std::erase_if(
      dims, [&](int64_t dim) { return slice.results[0].size(dim) == slice.operands[0].size(dim); });
  return Along(slice, dims, Factors::Kind::kSimple);
}

Factors OfDynamicUpdate(const Instruction& update) {
  Dims dims = hlo::AllDims(update.results[0]);
  std::erase_if(dims, [&](int64_t dim) {
    int64_t size = update.operands[1].size(dim);
    return size == 1 || size == update.operands[0].size(dim);
  });
  return Along(update, dims, Factors::Kind::kSimple);
}

Factors OfSort(const Instruction& sort) { return Along(sort, {DetailsOf<int64_t>(sort)}); }

Factors OfRows(const Instruction& instruction) {
  return Along(instruction, {instruction.operands[0].rank() - 1});
}

Factors OfMatrices(const Instruction& instruction) {
  int64_t rank = instruction.operands[0].rank();
  return Along(instruction, {rank - 2, rank - 1});
}

Factors OfWindows(const Instruction& instruction) {
  const auto& window = DetailsOf<hlo::Window>(instruction);
  Dims dims = Range(0, std::ssize(window.sizes));
  std::erase_if(dims, [&](int64_t dim) {
    return window.sizes[dim] == 1 && window.strides[dim] == 1 && window.low[dim] == 0 &&
           window.high[dim] == 0;
  });
  return Along(instruction, dims);
}

// Nothing is known of the op, so each chip does all of it.
Factors OfCall(const Instruction& call) { return Along(call, Range(0, call.results[0].rank())); }

bool CombinesBy(const Instruction& instruction, std::string_view op) {
  const std::vector<Instruction>& body = instruction.regions[0].instructions;
  return body.size() == 1 && body[0].op == op;
}

Factors OfBroadcast(const Instruction& broadcast) {
  return {.operands = {DetailsOf<Dims>(broadcast)},
          .result = Range(0, broadcast.results[0].rank())};
}

Factors OfTranspose(const Instruction& transpose) {
  return {.operands = {Range(0, transpose.operands[0].rank())},
          .result = DetailsOf<Dims>(transpose)};
}

Factors OfReduce(const Instruction& reduce) {
  const Dims& reduced = DetailsOf<Dims>(reduce);
  Factors factors{.result = OtherDims(reduced, reduce.operands[0].rank())};
  for (const Value& operand : reduce.operands) factors.operands.push_back(Range(0, operand.rank()));
  // XLA has no such all-reduce.
  if (CombinesBy(reduce, "stablehlo.xor")) {
    factors.kind = Factors::Kind::kFragile;
    for (int64_t dim : reduced) factors.operands[0][dim] = Factors::kWhole;
  }
  return factors;
}

Factors OfDot(const Instruction& dot) {
  const auto& [a, b] = DetailsOf<std::pair<hlo::DotDims, hlo::DotDims>>(dot);
  int64_t a_rank = dot.operands[0].rank();
  int64_t b_rank = dot.operands[1].rank();
  Dims a_shared = Join(a.batch, a.contracting);
  Dims b_shared = Join(b.batch, b.contracting);
  Dims b_factors = Range(a_rank, a_rank + b_rank);
  for (size_t i = 0; i < b_shared.size(); ++i) b_factors[b_shared[i]] = a_shared[i];
  Dims free = Join(OtherDims(a_shared, a_rank), Pick(b_factors, OtherDims(b_shared, b_rank)));
  return {Factors::Kind::kProduct, {Range(0, a_rank), b_factors}, Join(a.batch, free)};
}

// The spatial dimensions stay whole, and so do those that are divided into groups.
Factors OfConvolution(const Instruction& instruction) {
  enum : uint8_t { kBatch, kInputs, kOutputs, kSpatial };
  const auto& convolution =
      DetailsOf<std::pair<hlo::Convolution, hlo::Precision>>(instruction).first;
  Dims input = WholeDims(instruction.operands[0]);
  Dims kernel = input;
  Dims output = Range(kSpatial, kSpatial + std::ssize(input));
  if (convolution.batch_groups == 1) {
    input[convolution.input.batch] = output[convolution.output.batch] = kBatch;
  }
  if (convolution.feature_groups == 1) {
    input[convolution.input.feature] = kernel[convolution.kernel.feature] = kInputs;
  }
  if (convolution.batch_groups == 1 && convolution.feature_groups == 1) {
    kernel[convolution.kernel.batch] = output[convolution.output.feature] = kOutputs;
  }
  // With groups, XLA sums over all chips, also over those that have the same rows.
  return {Factors::Kind::kProduct,
          {input, kernel},
          output,
          /*reduces_over_all=*/convolution.batch_groups > 1};
}

// The factors of a gather. A scatter has the same ones, for its array, indices and updates.
Factors OfLookUp(const Instruction& instruction) {
  const Dims& indexed = DetailsOf<Dims>(instruction);
  const Value& array = instruction.operands[0];
  const Value& points = instruction.operands[1];
  Dims positions = Range(array.rank(), array.rank() + points.rank() - 1);
  // As in `torch.gather`, an index that is as long as its own dimension most likely just counts.
  for (int64_t i = 0; indexed.size() > 1 && i < std::ssize(positions); ++i) {
    if (hlo::Contains(indexed, i) && array.size(i) == points.size(i)) positions[i] = i;
  }
  return {Factors::Kind::kGather,
          {Range(0, array.rank()), Join(positions, {Factors::kWhole})},
          Join(positions, OtherDims(indexed, array.rank()))};
}

Factors OfScatter(const Instruction& scatter) {
  Factors look_up = OfLookUp(scatter);
  Dims& points = look_up.operands[1];
  Dims& updates = look_up.result;
  // Given split indices, XLA merges the chips' arrays by the scatter's own function. For one that
  // overwrites, that loses updates.
  if (!CombinesBy(scatter, "stablehlo.add")) {
    std::ranges::fill(points, Factors::kWhole);
    std::fill_n(updates.begin(), points.size() - 1, Factors::kWhole);
  }
  return {Factors::Kind::kScatter, {look_up.operands[0], points, updates}, look_up.operands[0]};
}

const std::map<std::string_view, Factors (*)(const Instruction&)> kFactorsByOp = {
    {"chlo.top_k", OfRows},
    {"func.call", OfCall},
    {"stablehlo.broadcast_in_dim", OfBroadcast},
    {"stablehlo.cholesky", OfMatrices},
    {"stablehlo.concatenate", OfConcatenate},
    {"stablehlo.convolution", OfConvolution},
    {"stablehlo.custom_call", OfCall},
    {"stablehlo.dot_general", OfDot},
    {"stablehlo.dynamic_slice", OfDynamicSlice},
    {"stablehlo.dynamic_update_slice", OfDynamicUpdate},
    {"stablehlo.fft", OfCall},
    {"stablehlo.gather", OfLookUp},
    {"stablehlo.reduce", OfReduce},
    {"stablehlo.reduce_window", OfWindows},
    {"stablehlo.scatter", OfScatter},
    {"stablehlo.select_and_scatter", OfWindows},
    {"stablehlo.sort", OfSort},
    {"stablehlo.transpose", OfTranspose},
    {"stablehlo.triangular_solve", OfMatrices},
};

}  // namespace

Factors FactorsOf(const Instruction& instruction) {
  auto found = kFactorsByOp.find(instruction.op);
  return found == kFactorsByOp.end() ? ByPosition(instruction) : found->second(instruction);
}

}  // namespace torch_tpu::sharding
