#include "hlo/guard.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "hlo/elementwise.h"
#include "hlo/linear.h"

namespace torch_tpu::hlo {
namespace {

bool IsInexact(const Value& x) { return IsFloat(x) || IsComplex(x); }

// Finds the values that need a guard. After simplifying, XLA may see an earlier value in place of a
// later one: it sees `a * b` in place of `reshape(a * b)`. The arguments and the values with a
// pattern that it may see are the later value's sources. The guard goes on the source, so that all
// uses share it.
class Analysis {
 public:
  explicit Analysis(const Region& function) : merges_(function.arguments.size()) {
    for (size_t i = 0; const Value& argument : function.arguments) {
      positions_[argument.id] = i++;
      if (IsInexact(argument)) sources_[argument.id] = {argument.id};
    }
    Visit(function);
    for (const Value& result : function.results) GuardSmallSources(result);
  }

  bool NeedsGuard(const Value& value) const { return guarded_.contains(value.id); }
  bool IsConstant(const Value& value) const { return constants_.contains(value.id); }

  Exposure Summarize(const Values& results) {
    Exposure exposure{merges_};
    for (const Value& value : results) {
      Exposure::Result& result = exposure.results.emplace_back();
      for (int source : sources_[value.id]) {
        if (positions_.contains(source)) {
          result.arguments.insert(positions_[source]);
        } else if (!guarded_.contains(source)) {
          result.patterns |= patterns_[source];
        }
      }
    }
    return exposure;
  }

 private:
  void Visit(const Region& region) {
    for (const Instruction& instruction : region.instructions) {
      for (const Region& inner : instruction.regions) Visit(inner);
      if (const auto* callee = std::any_cast<ExposureRef>(&instruction.attributes.details)) {
        VisitCall(instruction, **callee);
      } else if (instruction.op == "stablehlo.optimization_barrier") {
        VisitBarrier(instruction);
      } else if (Folds(instruction)) {
        VisitConstant(instruction);
      } else {
        VisitOp(instruction);
      }
    }
  }

  void VisitOp(const Instruction& instruction) {
    bool has_constant = HasConstant(instruction);
    for (size_t i = 0; const Value& operand : instruction.operands) {
      auto [merges, shows_through] = UseOf(instruction, i++, has_constant);
      Protect(operand, merges);
      if (shows_through && !IsConstant(operand)) ShowThrough(operand, instruction.results[0]);
    }
    for (const Value& result : instruction.results) {
      Define(result, PatternsOf(instruction, has_constant));
    }
  }

  void VisitCall(const Instruction& call, const Exposure& callee) {
    // The callee was analyzed as if no argument were constant. A constant argument can make any of
    // its ops vanish, so the other arguments need guards against every pattern.
    bool has_constant = HasConstant(call);
    for (size_t i = 0; i < call.operands.size(); ++i) {
      Protect(call.operands[i], callee.merges[i] | (has_constant ? kAnyComputed : 0));
    }
    bool folds = has_constant && AreAllConstant(call.operands);
    for (size_t i = 0; i < call.results.size(); ++i) {
      const auto& [patterns, arguments] = callee.results[i];
      for (size_t argument : arguments) {
        const Value& operand = call.operands[argument];
        if (!IsConstant(operand)) ShowThrough(operand, call.results[i]);
      }
      bool is_constant = folds || (patterns == kConstant && arguments.empty());
      if (is_constant) constants_.insert(call.results[i].id);
      Define(call.results[i], is_constant ? kConstant : patterns);
    }
  }

  // XLA drops optimization barriers before it generates code, so it may still form a fused
  // multiply-add across one.
  void VisitBarrier(const Instruction& barrier) {
    for (size_t i = 0; i < barrier.operands.size(); ++i) {
      if (!IsConstant(barrier.operands[i])) ShowThrough(barrier.operands[i], barrier.results[i]);
    }
  }

  void VisitConstant(const Instruction& instruction) {
    const Value& result = instruction.results[0];
    constants_.insert(result.id);
    if (!OnlyMoves(instruction)) return Define(result, kConstant);
    for (const Value& operand : instruction.operands) ShowThrough(operand, result);
  }

  // Guards the sources that are smaller than the result, such as a scalar that is broadcast. A
  // caller could guard only the whole result, and XLA would then store that array instead of
  // recomputing it from a few elements.
  void GuardSmallSources(const Value& result) {
    if (IsConstant(result)) return;
    for (int source : sources_[result.id]) {
      if (sizes_.contains(source) && sizes_[source] < result.numel()) guarded_.insert(source);
    }
  }

  bool Folds(const Instruction& instruction) const {
    if (instruction.operands.empty()) return instruction.op == "stablehlo.constant";
    bool is_plain = instruction.results.size() == 1 && instruction.regions.empty();
    return is_plain && AreAllConstant(instruction.operands);
  }

  bool AreAllConstant(const Values& values) const {
    return std::ranges::all_of(values, [&](const Value& value) { return IsConstant(value); });
  }

  bool HasConstant(const Instruction& instruction) const {
    return std::ranges::any_of(instruction.operands,
                               [&](const Value& value) { return IsConstant(value); });
  }

  void Define(const Value& value, Patterns patterns) {
    if (patterns == 0 || !IsInexact(value)) return;
    patterns_[value.id] = patterns;
    sizes_[value.id] = value.numel();
    sources_[value.id].insert(value.id);
  }

  void ShowThrough(const Value& operand, const Value& result) {
    if (!IsInexact(result)) return;
    for (int source : sources_[operand.id]) {
      if (!guarded_.contains(source)) sources_[result.id].insert(source);
    }
  }

  void Protect(const Value& operand, Patterns merges) {
    for (int source : sources_[operand.id]) {
      if (positions_.contains(source)) {
        merges_[positions_[source]] |= merges;
      } else if (patterns_[source] & merges) {
        guarded_.insert(source);
      }
    }
  }

  // The maps and sets are keyed by the ids of values.
  std::unordered_map<int, size_t> positions_;
  std::unordered_map<int, Patterns> patterns_;
  std::unordered_map<int, int64_t> sizes_;
  std::unordered_map<int, std::set<int>> sources_;
  std::unordered_set<int> constants_;
  std::unordered_set<int> guarded_;

  std::vector<Patterns> merges_;
};

// Returns `x` through a select that XLA cannot simplify. A select stays inside its fusion, so it
// costs no memory traffic. An optimization barrier would end the fusion on a TPU, and would not
// prevent a fused multiply-add on the CPU plugin.
Value Opaque(const Value& x) {
  if (IsComplex(x)) return Complex(Opaque(Real(x)), Opaque(Imag(x)));
  return Select(Equal(x, x), x, kNan);
}

// Gives `result` a new id, and returns the guard's instructions. They define the old id, so
// existing uses read the guarded value.
std::vector<Instruction> GuardOf(Value& result, bool is_constant) {
  Region guard = Function::Current().BuildRegion({result.type}, [&](const Values& raw) {
    // XLA would fold a select between constants, so a constant gets an optimization barrier.
    return Values{is_constant ? OptimizationBarrier(raw[0]) : Opaque(raw[0])};
  });
  guard.instructions.back().results[0] = std::exchange(result, guard.arguments[0]);
  return std::move(guard.instructions);
}

void InsertGuards(Region& region, const Analysis& analysis) {
  for (Instruction& instruction : std::exchange(region.instructions, {})) {
    for (Region& inner : instruction.regions) InsertGuards(inner, analysis);
    std::vector<Instruction> guards;
    for (Value& result : instruction.results) {
      if (!analysis.NeedsGuard(result)) continue;
      std::ranges::move(GuardOf(result, analysis.IsConstant(result)), std::back_inserter(guards));
    }
    region.instructions.push_back(std::move(instruction));
    std::ranges::move(guards, std::back_inserter(region.instructions));
  }
}

}  // namespace

ExposureRef ExposureOf(const Region& function) {
  return std::make_shared<Exposure>(Analysis(function).Summarize(function.results));
}

Region Guarded(Region function) {
  InsertGuards(function, Analysis(function));
  return function;
}

}  // namespace torch_tpu::hlo
