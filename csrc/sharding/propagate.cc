#include "sharding/propagate.h"

#include <algorithm>

#include "hlo/copier.h"
#include "hlo/elementwise.h"
#include "hlo/shardy.h"
#include "sharding/defaults.h"
#include "sharding/strategy.h"

namespace torch_tpu::sharding {
namespace {

using hlo::Instruction;
using hlo::Region;
using hlo::Value;
using hlo::Values;

// Where a split dimension is reshaped into fewer heads than there are chips, several chips share
// each head, as in tensor parallelism. Half a head would take collectives throughout attention.
Sharding WithWholeHeads(Sharding reshaped, const Sharding& before, int64_t rank) {
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    for (int earlier = 0; earlier < i && reshaped.DimOf(i) == rank - 1; ++earlier) {
      bool spills_over =
          before.DimOf(earlier) == before.DimOf(i) && reshaped.DimOf(earlier) != rank - 1;
      if (spills_over) reshaped.Set(i, Sharding::kNoDim);
    }
  }
  return reshaped;
}

class Propagator {
 public:
  explicit Propagator(bool trains) : trains_(trains) {}

  Propagated Run(const Region& function, const Values& arguments,
                 std::span<const Sharding> shardings) && {
    copier_.Define(function.arguments, arguments);
    for (size_t i = 0; i < shardings.size(); ++i) Place(function.arguments[i], shardings[i]);
    for (const Instruction& instruction : function.instructions) {
      std::optional<Strategy> strategy = Visit(instruction);
      if (!strategy) {
        copier_.Copy(instruction);
      } else if (FactorsOf(instruction).has_choices()) {
        EmitConstrained(instruction, *strategy);
      } else {
        copier_.Copy(instruction, MovedOperands(instruction, *strategy));
      }
    }
    propagated_.results = copier_.Find(function.results);
    for (const Value& result : function.results)
      propagated_.shardings.push_back(ShardingOf(result));
    return std::move(propagated_);
  }

 private:
  const Sharding& ShardingOf(const Value& value) const { return placed_.at(value.id).sharding; }

  Placed& Place(const Value& value, const Sharding& sharding) {
    return placed_[value.id] = {sharding.FittedTo(value.shape()), value.type.bytes(),
                                /*is_broadcast=*/false, value.shape()};
  }

  // Places the instruction's results. Returns a strategy if XLA has to be told of it.
  std::optional<Strategy> Visit(const Instruction& instruction) {
    if (const auto* wanted = std::any_cast<Sharding>(&instruction.attributes.details)) {
      Need(instruction.operands[0], Place(instruction.results[0], *wanted).sharding);
    } else if (instruction.op == "stablehlo.reshape") {
      return VisitReshape(instruction.operands[0], instruction.results[0]);
    } else if (instruction.op == "stablehlo.while") {
      VisitControlFlow(instruction, instruction.regions[1], instruction.operands);
    } else if (instruction.op == "stablehlo.if") {
      VisitControlFlow(instruction, instruction.regions[0], {});
    } else {
      return VisitOp(instruction);
    }
    return std::nullopt;
  }

  std::optional<Strategy> VisitOp(const Instruction& instruction) {
    std::vector<Placed> operands;
    operands.reserve(instruction.operands.size());
    for (const Value& operand : instruction.operands) operands.push_back(placed_.at(operand.id));
    Factors factors = FactorsOf(instruction);
    Strategy strategy = ChooseStrategy(instruction, factors, operands, trains_);
    for (size_t i = 0; i < operands.size(); ++i)
      Need(instruction.operands[i], strategy.operands[i]);
    for (const Value& result : instruction.results) Place(result, strategy.result);

    Placed& result = placed_[instruction.results[0].id];
    if (instruction.op == "stablehlo.convert") result.first_shape = operands[0].first_shape;
    bool is_elementwise = factors.kind == Factors::Kind::kElementwise;
    if (instruction.op == "stablehlo.broadcast_in_dim" || operands.empty() ||
        (is_elementwise && std::ranges::all_of(operands, &Placed::is_broadcast))) {
      result.is_broadcast = true;
      result.bytes = operands.empty() ? 0 : std::ranges::max(operands, {}, &Placed::bytes).bytes;
    }
    if (factors.kind == Factors::Kind::kPlain) return std::nullopt;
    return strategy;
  }

  std::optional<Strategy> VisitReshape(const Value& operand, const Value& result) {
    Placed placed = placed_.at(operand.id);
    Sharding carried = Reshaped(placed.sharding, operand.shape(), result.shape());
    placed.sharding = WithWholeHeads(carried, placed.sharding, result.rank());
    Sharding needed = Reshaped(placed.sharding, result.shape(), operand.shape());
    Need(operand, needed);
    // An array is stored in the shape that its op wrote, which a view may have to split again.
    if (result.rank() >= std::ssize(placed.first_shape)) placed.first_shape = result.shape();
    placed_[result.id] = placed;
    // XLA may know a cheaper way than a gather for the splits that do not line up.
    if (placed.sharding == carried) return std::nullopt;
    return Strategy{.operands = {needed}};
  }

  // XLA partitions the body by itself. A loop's state is split as it begins, or else as one round
  // leaves it.
  void VisitControlFlow(const Instruction& instruction, const Region& body, const Values& state) {
    for (size_t i = 0; i < state.size(); ++i) Place(body.arguments[i], ShardingOf(state[i]));
    for (const Instruction& inner : body.instructions) Visit(inner);
    for (size_t i = 0; i < body.results.size(); ++i) {
      bool begins_split = i < state.size() && !ShardingOf(state[i]).is_replicated();
      Place(instruction.results[i], ShardingOf(begins_split ? state[i] : body.results[i]));
    }
  }

  void Need(const Value& value, const Sharding& wanted) {
    Resharding resharding{value.type, ShardingOf(value), wanted};
    if (!placed_.at(value.id).is_broadcast && IsLarge(value.shape()) &&
        resharding.MovesElements()) {
      propagated_.reshardings.push_back(std::move(resharding));
    }
  }

  // Without the first constraint, XLA may move an earlier value instead, such as a weight before
  // its conversion to 16 bits.
  Value Moved(const Value& operand, const Sharding& wanted) {
    propagated_.has_constraints = true;
    const Sharding& present = ShardingOf(operand);
    Value copy = copier_.Find(operand);
    if (present != wanted && !present.is_replicated()) copy = hlo::Constrain(copy, present);
    return hlo::Constrain(copy, wanted);
  }

  Values MovedOperands(const Instruction& instruction, const Strategy& strategy) {
    Values operands;
    for (size_t i = 0; const Value& operand : instruction.operands) {
      const Sharding& wanted = strategy.operands[i++];
      bool moves = Resharding{operand.type, ShardingOf(operand), wanted}.MovesElements() &&
                   !placed_.at(operand.id).is_broadcast;
      operands.push_back(moves ? Moved(operand, wanted) : copier_.Find(operand));
    }
    return operands;
  }

  void EmitConstrained(const Instruction& instruction, const Strategy& strategy) {
    Values operands;
    for (size_t i = 0; const Value& operand : instruction.operands) {
      operands.push_back(Moved(operand, strategy.operands[i++]));
    }

    // As in FSDP, the gradient of a large bfloat16 weight is summed over the chips in bfloat16.
    // Float32 would double its traffic.
    const Value& result = instruction.results[0];
    Instruction changed = instruction;
    if (strategy.sums_over_rows && IsLarge(result.shape()) &&
        operands[0].dtype() == DType::BFloat16) {
      changed.results[0].type.dtype = DType::BFloat16;
    }
    copier_.Copy(changed, operands);
    Value computed = copier_.Find(result);
    // Asked for a split result at once, XLA would gather a whole table to look up a few rows.
    if (instruction.op == "stablehlo.gather")
      computed = hlo::Constrain(computed, strategy.computed);
    computed = hlo::Constrain(computed, strategy.result);
    copier_.Define({result}, {hlo::Convert(computed, result.dtype())});
  }

  bool trains_;
  hlo::Copier copier_;
  std::unordered_map<int, Placed> placed_;
  Propagated propagated_;
};

}  // namespace

bool Resharding::MovesElements() const {
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (from.Uses(i) && from.DimOf(i) != to.DimOf(i)) return true;
  }
  return false;
}

std::string Resharding::Spelling() const {
  int64_t rank = std::ssize(type.shape);
  return torch_tpu::Spelling(type) + " goes from " + from.Spelling(rank) + " to " +
         to.Spelling(rank);
}

Propagated Propagate(const Region& function, const Values& arguments,
                     std::span<const Sharding> shardings, bool trains) {
  return Propagator(trains).Run(function, arguments, shardings);
}

}  // namespace torch_tpu::sharding
