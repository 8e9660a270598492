#include "sharding/strategy.h"

#include <algorithm>

#include "hlo/shape.h"
#include "sharding/defaults.h"

namespace torch_tpu::sharding {
namespace {

class Chooser {
 public:
  Chooser(const hlo::Instruction& instruction, const Factors& factors,
          const std::vector<Placed>& operands, bool trains)
      : instruction_(instruction),
        factors_(factors),
        operands_(operands),
        trains_(trains),
        strategy_{.operands = std::vector<Sharding>(operands.size())} {}

  Strategy Run() && {
    int reducing = 0;
    for (int sub_axis = 0; sub_axis < mesh().sub_axis_count(); ++sub_axis) {
      if (JoinsSmallWholeArray(sub_axis)) continue;
      std::optional<int64_t> rows = FactorOfRows(sub_axis);
      int64_t factor = rows ? *rows : Cheapest(sub_axis);
      if (factor == Factors::kWhole) factor = Refuge(sub_axis);
      Split(factor, sub_axis);
      reducing += IsReduced(factor);
    }
    if (factors_.reduces_over_all && reducing < mesh().sub_axis_count()) {
      strategy_ = {.operands = std::vector<Sharding>(operands_.size())};
    }
    strategy_.result = PlaceResult();
    return std::move(strategy_);
  }

 private:
  const hlo::Value& result() const { return instruction_.results[0]; }

  static int64_t DimWith(const Dims& factors, int64_t factor) {
    auto found = std::ranges::find(factors, factor);
    bool is_absent = factor == Factors::kWhole || found == factors.end();
    return is_absent ? Sharding::kNoDim : found - factors.begin();
  }

  // The factor that the sub-axis splits in this operand now.
  int64_t FactorIn(size_t operand, int sub_axis) const {
    const Sharding& sharding = operands_[operand].sharding;
    return sharding.Uses(sub_axis) ? factors_.operands[operand][sharding.DimOf(sub_axis)]
                                   : Factors::kWhole;
  }

  bool IsReduced(int64_t factor) const {
    return factor != Factors::kWhole && !hlo::Contains(factors_.result, factor);
  }

  bool CanSplit(int64_t factor, int sub_axis) const {
    if (factor == Factors::kWhole) return false;
    return IsReduced(factor) || strategy_.computed.CanSplit(
                                    result().shape(), DimWith(factors_.result, factor), sub_axis);
  }

  // A decoded token's hidden state stays whole when a layer's result is added to it. It is then
  // gathered once, and not for the norm and for each product that follow.
  bool JoinsSmallWholeArray(int sub_axis) const {
    if (trains_ || instruction_.op != "stablehlo.add" || IsLarge(result().shape())) return false;
    return std::ranges::any_of(operands_, [&](const Placed& operand) {
      return !operand.is_broadcast && !operand.sharding.Uses(sub_axis);
    });
  }

  // Returns the factor that keeps a product's batch split while a model trains. PyTorch's layers
  // have the batch in the first operand.
  std::optional<int64_t> FactorOfRows(int sub_axis) {
    bool is_product = factors_.kind == Factors::Kind::kProduct;
    if (!trains_ || !is_product || !mesh().sub_axes()[sub_axis].splits_rows) return std::nullopt;
    int64_t first = FactorIn(0, sub_axis);
    int64_t second = FactorIn(1, sub_axis);
    // This is the gradient of a weight.
    if (IsReduced(first) && first == second) {
      strategy_.sums_over_rows = true;
      return first;
    }
    bool is_second_alone =
        !hlo::Contains(factors_.operands[0], second) || second == Factors::kWhole;
    if (first == Factors::kWhole && is_second_alone) first = FactorOfNewRows(sub_axis);
    return !IsReduced(first) && CanSplit(first, sub_axis) ? std::optional(first) : std::nullopt;
  }

  int64_t FactorOfNewRows(int sub_axis) const {
    const Dims& shape = operands_[0].first_shape;
    Sharding rows = Reshaped(ByRows(shape), shape, instruction_.operands[0].shape());
    return rows.Uses(sub_axis) ? factors_.operands[0][rows.DimOf(sub_axis)] : Factors::kWhole;
  }

  int64_t CostOf(int64_t factor, int sub_axis) const {
    int64_t bytes = IsReduced(factor) ? result().type.bytes() : 0;
    for (size_t i = 0; i < operands_.size(); ++i) {
      bool stays = factor != Factors::kWhole && FactorIn(i, sub_axis) == factor;
      if (operands_[i].sharding.Uses(sub_axis) && !stays) bytes += operands_[i].bytes;
    }
    return bytes;
  }

  // Of equal choices, that of the earliest operand wins.
  int64_t Cheapest(int sub_axis) const {
    int64_t best = Factors::kWhole;
    for (size_t i = operands_.size(); i-- > 0;) {
      int64_t factor = FactorIn(i, sub_axis);
      if (factor == best || !CanSplit(factor, sub_axis)) continue;
      if (CostOf(factor, sub_axis) <= CostOf(best, sub_axis)) best = factor;
    }
    return best;
  }

  // If the op needs a split dimension of a large operand whole, the split moves to another
  // dimension. The operand might not fit on one chip.
  int64_t Refuge(int sub_axis) const {
    for (size_t i = 0; factors_.kind < Factors::Kind::kProduct && i < operands_.size(); ++i) {
      const Placed& operand = operands_[i];
      bool is_large = !operand.is_broadcast && IsLarge(instruction_.operands[i].shape());
      if (!is_large || !operand.sharding.Uses(sub_axis)) continue;
      for (int64_t factor : factors_.operands[i]) {
        if (!IsReduced(factor) && CanSplit(factor, sub_axis)) return factor;
      }
    }
    return Factors::kWhole;
  }

  void Split(int64_t factor, int sub_axis) {
    strategy_.computed.Set(sub_axis, DimWith(factors_.result, factor));
    for (size_t i = 0; i < operands_.size(); ++i) {
      Sharding& wanted = strategy_.operands[i];
      int64_t dim = DimWith(factors_.operands[i], factor);
      if (wanted.CanSplit(instruction_.operands[i].shape(), dim, sub_axis))
        wanted.Set(sub_axis, dim);
    }
  }

  Sharding PlaceResult() const {
    Sharding placed = strategy_.computed;
    if (factors_.kind < Factors::Kind::kProduct) return placed;
    // A batch of token ids is too small to be split, so the rows begin at its embedding.
    bool is_embedding = factors_.kind == Factors::Kind::kGather &&
                        instruction_.operands[0].rank() == 2 &&
                        instruction_.operands[1].size(-1) == 1;
    if (trains_ && is_embedding) {
      Sharding rows = ByRows(result().shape());
      for (int i = 0; i < mesh().sub_axis_count(); ++i) {
        if (rows.Uses(i)) placed.Set(i, rows.DimOf(i));
      }
      return placed.FittedTo(result().shape());
    }
    return IsLarge(result().shape()) ? Spread(placed, result().shape()) : placed;
  }

  const hlo::Instruction& instruction_;
  const Factors& factors_;
  const std::vector<Placed>& operands_;
  bool trains_;
  Strategy strategy_;
};

}  // namespace

Strategy ChooseStrategy(const hlo::Instruction& instruction, const Factors& factors,
                        const std::vector<Placed>& operands, bool trains) {
  return Chooser(instruction, factors, operands, trains).Run();
}

}  // namespace torch_tpu::sharding
