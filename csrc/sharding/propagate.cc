#include "sharding/propagate.h"

#include <algorithm>

#include "hlo/copier.h"
#include "hlo/elementwise.h"
#include "hlo/linear.h"
#include "hlo/shardy.h"
#include "sharding/defaults.h"
#include "sharding/strategy.h"
#include "sharding/substitutes.h"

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

// The CPU plugin's FFT fails on the layout that a collective leaves, and a vector has no other.
Value InRowMajorOrder(const Value& x) {
  return hlo::Reshape(hlo::OptimizationBarrier(hlo::Constrain(hlo::Flatten(x), {})), x.shape());
}

class Propagator {
 public:
  explicit Propagator(bool trains) : trains_(trains) {}

  Propagated Run(const Region& function, const Values& arguments,
                 std::span<const Sharding> shardings) && {
    copier_.Define(function.arguments, arguments);
    for (size_t i = 0; i < shardings.size(); ++i) Place(function.arguments[i], shardings[i]);
    EmitAll(function);
    propagated_.results = copier_.Find(function.results);
    propagated_.shardings = ShardingsOf(function.results);
    return std::move(propagated_);
  }

 private:
  const Sharding& ShardingOf(const Value& value) const { return placed_.at(value.id).sharding; }

  std::vector<Sharding> ShardingsOf(const Values& values) const {
    std::vector<Sharding> shardings;
    shardings.reserve(values.size());
    for (const Value& value : values) shardings.push_back(ShardingOf(value));
    return shardings;
  }

  Placed& Place(const Value& value, const Sharding& sharding) {
    return placed_[value.id] = {sharding.FittedTo(value.shape()), value.type.bytes(),
                                /*is_broadcast=*/false, value.shape()};
  }

  void EmitAll(const Region& region) {
    for (const Instruction& instruction : region.instructions) {
      std::vector<Sharding> shardings = ShardingsOf(instruction.operands);
      if (hlo::RegionBody substitute = SubstituteFor(instruction, shardings)) {
        EmitSubstitute(instruction, substitute);
      } else if (const auto* wanted = std::any_cast<Sharding>(&instruction.attributes.details)) {
        Need(instruction.operands[0], Place(instruction.results[0], *wanted).sharding);
        copier_.Copy(instruction);
      } else if (instruction.op == "stablehlo.reshape") {
        EmitReshape(instruction);
      } else if (instruction.op == "stablehlo.while" || instruction.op == "stablehlo.if") {
        EmitControlFlow(instruction);
      } else {
        EmitOp(instruction);
      }
    }
  }

  void EmitSubstitute(const Instruction& instruction, const hlo::RegionBody& substitute) {
    const Values& operands = instruction.operands;
    Region body = hlo::Function::Current().BuildRegion(TypesOf(operands), substitute);
    Propagated inner = Propagate(body, copier_.Find(operands), ShardingsOf(operands), trains_);
    copier_.Define(instruction.results, inner.results);
    Place(instruction.results[0], inner.shardings[0]);
    std::ranges::move(inner.reshardings, std::back_inserter(propagated_.reshardings));
    propagated_.is_changed = true;
  }

  void EmitOp(const Instruction& instruction) {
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
    bool is_elementwise = instruction.attributes.details.type() == typeid(hlo::Elementwise);
    if (instruction.op == "stablehlo.broadcast_in_dim" || operands.empty() ||
        (is_elementwise && std::ranges::all_of(operands, &Placed::is_broadcast))) {
      result.is_broadcast = true;
      result.bytes = operands.empty() ? 0 : std::ranges::max(operands, {}, &Placed::bytes).bytes;
    }
    if (factors.is_constrained()) {
      EmitConstrained(instruction, strategy);
    } else if (factors.kind == Factors::Kind::kSimple) {
      copier_.Copy(instruction, MovedOperands(instruction, strategy));
    } else if (instruction.op == "stablehlo.pad") {
      EmitPad(instruction);
    } else {
      copier_.Copy(instruction);
    }
  }

  // XLA would merge a later slice into the pad, which then crops. See substitutes.cc.
  void EmitPad(const Instruction& pad) {
    copier_.Copy(pad);
    copier_.Define(pad.results, {hlo::OptimizationBarrier(copier_.Find(pad.results[0]))});
    propagated_.is_changed = true;
  }

  void EmitReshape(const Instruction& reshape) {
    const Value& operand = reshape.operands[0];
    const Value& result = reshape.results[0];
    Placed placed = placed_.at(operand.id);
    Sharding carried = Reshaped(placed.sharding, operand.shape(), result.shape());
    placed.sharding = WithWholeHeads(carried, placed.sharding, result.rank());
    Sharding needed = Reshaped(placed.sharding, result.shape(), operand.shape());
    Need(operand, needed);
    // An array is stored in the shape that its op wrote, which a view may have to split again.
    if (result.rank() >= std::ssize(placed.first_shape)) placed.first_shape = result.shape();
    placed_[result.id] = placed;
    // XLA may know a cheaper way than a gather for the splits that do not line up.
    bool moves = placed.sharding != carried && !placed.is_broadcast;
    copier_.Copy(reshape, {moves ? Moved(operand, needed) : copier_.Find(operand)});
  }

  // A loop's state is split as it begins, or else as one round leaves it.
  void EmitControlFlow(const Instruction& instruction) {
    hlo::Function& function = hlo::Function::Current();
    const Values& state = instruction.operands;
    std::vector<Region> regions;
    regions.reserve(instruction.regions.size());
    for (const Region& region : instruction.regions) {
      regions.push_back(function.BuildRegion(TypesOf(region.arguments), [&](const Values& inputs) {
        copier_.Define(region.arguments, inputs);
        for (size_t i = 0; i < inputs.size(); ++i) Place(region.arguments[i], ShardingOf(state[i]));
        EmitAll(region);
        return copier_.Find(region.results);
      }));
    }
    const Region& body = instruction.regions.back();
    for (size_t i = 0; i < body.results.size(); ++i) {
      bool begins_split = i < body.arguments.size() && !ShardingOf(state[i]).is_replicated();
      Place(instruction.results[i], ShardingOf(begins_split ? state[i] : body.results[i]));
    }
    copier_.Define(instruction.results,
                   function.Emit(instruction.op, copier_.Find(state), TypesOf(instruction.results),
                                 instruction.attributes, std::move(regions)));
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
    propagated_.is_changed = true;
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

    if (instruction.op == "stablehlo.fft") operands[0] = InRowMajorOrder(operands[0]);

    // As in FSDP, the gradient of a large bfloat16 weight is summed over the chips in bfloat16.
    // Float32 would double its traffic.
    Instruction changed = instruction;
    if (strategy.sums_over_rows && IsLarge(changed.results[0].shape()) &&
        operands[0].dtype() == DType::BFloat16) {
      changed.results[0].type.dtype = DType::BFloat16;
    }
    copier_.Copy(changed, operands);
    for (const Value& result : instruction.results) {
      Value computed = copier_.Find(result);
      if (instruction.op == "stablehlo.fft") computed = InRowMajorOrder(computed);
      // Asked for the final sharding at once, XLA would find its own way there, such as gathering a
      // whole table to look up a few rows. Only a matrix product and a scatter gain by that.
      bool goes_straight =
          instruction.op == "stablehlo.dot_general" || instruction.op == "stablehlo.scatter";
      if (!goes_straight && strategy.computed != strategy.result) {
        computed = hlo::Constrain(computed, strategy.computed);
      }
      computed = hlo::Constrain(computed, ShardingOf(result));
      copier_.Define({result}, {hlo::Convert(computed, result.dtype())});
    }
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
