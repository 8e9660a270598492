#include "sharding/factors.h"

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
    factors.kind = Factors::Kind::kElementwise;
  }
  for (const Value& operand : instruction.operands) {
    Dims& dims = factors.operands.emplace_back(Range(0, std::min(operand.rank(), rank)));
    dims.resize(operand.rank(), Factors::kWhole);
  }
  return factors;
}

Factors ByPositionWithout(const Instruction& instruction, int64_t dim) {
  Factors factors = ByPosition(instruction);
  for (Dims& dims : factors.operands) dims[dim] = Factors::kWhole;
  return factors;
}

Factors OfSort(const Instruction& sort) {
  return ByPositionWithout(sort, DetailsOf<int64_t>(sort));
}

Factors OfTopK(const Instruction& top_k) {
  return ByPositionWithout(top_k, top_k.operands[0].rank() - 1);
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
  Factors factors{.result = OtherDims(DetailsOf<Dims>(reduce), reduce.operands[0].rank())};
  for (const Value& operand : reduce.operands) factors.operands.push_back(Range(0, operand.rank()));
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
  return {Factors::Kind::kProduct, {input, kernel}, output};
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
  auto [kind, operands, updates] = OfLookUp(scatter);
  return {Factors::Kind::kScatter, {operands[0], operands[1], updates}, operands[0]};
}

const std::map<std::string_view, Factors (*)(const Instruction&)> kFactorsByOp = {
    {"chlo.top_k", OfTopK},
    {"stablehlo.broadcast_in_dim", OfBroadcast},
    {"stablehlo.convolution", OfConvolution},
    {"stablehlo.dot_general", OfDot},
    {"stablehlo.gather", OfLookUp},
    {"stablehlo.reduce", OfReduce},
    {"stablehlo.scatter", OfScatter},
    {"stablehlo.sort", OfSort},
    {"stablehlo.transpose", OfTranspose},
};

}  // namespace

Factors FactorsOf(const Instruction& instruction) {
  auto found = kFactorsByOp.find(instruction.op);
  return found == kFactorsByOp.end() ? ByPosition(instruction) : found->second(instruction);
}

}  // namespace torch_tpu::sharding
