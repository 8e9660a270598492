#include "sharding/substitutes.h"

#include <algorithm>

#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "sharding/defaults.h"

namespace torch_tpu::sharding {
namespace {

using namespace hlo;  // NOLINT(google-build-using-namespace)

// XLA drops a pad that crops as much as it adds, if only its result is split.
RegionBody PadAndThenCrop(const Instruction& pad) {
  const auto& placement = std::any_cast<const Placement&>(pad.attributes.details);
  const Dims& shape = pad.results[0].shape();
  Dims low, high, interior, starts, limits;
  bool crops = false;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    int64_t size = pad.operands[0].size(dim);
    int64_t before = placement.starts[dim];
    interior.push_back(placement.steps[dim] - 1);
    int64_t after = shape[dim] - before - size - interior[dim] * std::max<int64_t>(size - 1, 0);
    crops |= before < 0 || after < 0;
    low.push_back(std::max<int64_t>(before, 0));
    high.push_back(std::max<int64_t>(after, 0));
    starts.push_back(low[dim] - before);
    limits.push_back(starts[dim] + shape[dim]);
  }
  if (!crops) return nullptr;
  return [=](const Values& operands) -> Values {
    Value padded = Pad(operands[0], operands[1], low, high, interior);
    return {Slice(padded, starts, limits, Dims(shape.size(), 1))};
  };
}

// Returns a split dimension of `whole` of which `window` takes a part, if the window is no larger
// than a shard.
std::optional<int64_t> CutDim(const Value& whole, const Value& window, const Sharding& sharding) {
  bool is_small = window.numel() > 0 && window.numel() * mesh().size() <= whole.numel();
  for (int64_t dim = 0; is_small && IsLarge(whole.shape()) && dim < whole.rank(); ++dim) {
    // LookUpTwice itself slices one of two rows, so looking that row up would never end.
    if (whole.size(dim) == 2) continue;
    if (window.size(dim) < whole.size(dim) && sharding.PartsOf(dim) > 1) return dim;
  }
  return std::nullopt;
}

// The chips add up what each has found. As integers, -0 and subnormal numbers survive that.
Value RowsAt(const Value& x, int64_t dim, const Value& positions) {
  Value bits = IsFloat(x) && x.dtype() != DType::Double ? Bitcast(x, BitsOf(x.dtype())) : x;
  Value rows = MoveDim(Gather(bits, {dim}, {positions}), 0, dim);
  return rows.dtype() == x.dtype() ? rows : Bitcast(rows, x.dtype());
}

// Each chip can look up the rows that it has, where a slice would gather the whole array.
RegionBody SliceByLookUp(const Instruction& slice, int64_t dim) {
  const Dims& sizes = slice.results[0].shape();
  if (const auto* placement = std::any_cast<Placement>(&slice.attributes.details)) {
    return [=](const Values& operands) -> Values {
      auto [starts, steps] = *placement;
      Value counts = Iota({sizes[dim]}, 0, IndexDType(operands[0].size(dim)));
      Value rows = RowsAt(operands[0], dim, counts * steps[dim] + starts[dim]);
      starts[dim] = 0;
      steps[dim] = 1;
      Dims limits = starts;
      for (size_t i = 0; i < limits.size(); ++i) limits[i] += (sizes[i] - 1) * steps[i] + 1;
      return {Slice(rows, starts, limits, steps)};
    };
  }
  return [=](const Values& operands) -> Values {
    Values starts(operands.begin() + 1, operands.end());
    Value start = std::exchange(starts[dim], FullLike(starts[dim], 0));
    Value rows = RowsAt(operands[0], dim, start + Iota({sizes[dim]}, 0, start.dtype()));
    return {DynamicSlice(rows, starts, sizes)};
  };
}

RegionBody UpdateByScatter(int64_t dim) {
  return [dim](const Values& operands) -> Values {
    const Value& x = operands[0];
    const Value& update = operands[1];
    Values starts(operands.begin() + 2, operands.end());
    Value start = std::exchange(starts[dim], FullLike(starts[dim], 0));
    Value positions = start + Iota({update.size(dim)}, 0, start.dtype());
    Value rows = DynamicUpdateSlice(RowsAt(x, dim, positions), update, starts);
    return {Scatter(x, {dim}, {positions}, MoveDim(rows, dim, 0), Overwrite)};
  };
}

// XLA turns the look-up of a single row, such as one token's embedding, back into a slice.
RegionBody LookUpTwice(const Instruction& gather, const Sharding& table) {
  const auto& dims = std::any_cast<const Dims&>(gather.attributes.details);
  bool is_split = std::ranges::any_of(dims, [&](int64_t dim) { return table.PartsOf(dim) > 1; });
  if (!is_split || gather.operands[1].numel() != std::ssize(dims)) return nullptr;
  return [dims, shape = gather.results[0].shape()](const Values& operands) -> Values {
    Value point = Flatten(operands[1]);
    Values indices;
    for (int64_t i = 0; i < point.numel(); ++i) {
      indices.push_back(At(point, 0, i) * Iota({2}, 0, point.dtype()));
    }
    return {Reshape(At(Gather(operands[0], dims, indices), 0, 1), shape)};
  };
}

}  // namespace

RegionBody SubstituteFor(const Instruction& instruction, std::span<const Sharding> operands) {
  const std::string& op = instruction.op;
  if (op == "stablehlo.pad") return PadAndThenCrop(instruction);
  if (op == "stablehlo.gather") return LookUpTwice(instruction, operands[0]);
  if (op == "stablehlo.slice" || op == "stablehlo.dynamic_slice") {
    auto dim = CutDim(instruction.operands[0], instruction.results[0], operands[0]);
    if (dim) return SliceByLookUp(instruction, *dim);
  } else if (op == "stablehlo.dynamic_update_slice") {
    auto dim = CutDim(instruction.operands[0], instruction.operands[1], operands[0]);
    // XLA writes a single row well.
    if (dim && instruction.operands[1].size(*dim) > 1) return UpdateByScatter(*dim);
  }
  return nullptr;
}

}  // namespace torch_tpu::sharding
