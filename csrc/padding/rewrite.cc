#include "padding/rewrite.h"

#include <algorithm>
#include <unordered_map>

#include "hlo/reduce.h"
#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

Padded Poisoned(Padded x) {
  DType dtype = x.value.dtype();
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    Value poison =
        c10::isIntegralType(dtype, /*includeBool=*/true)
            ? Select(Equal(Iota(x.value.shape(), dim) % 2, 0), Lowest(dtype), Highest(dtype))
            : Constant(kNan, dtype);
    x.value = Masked(x, {dim}, poison);
  }
  return x;
}

class Rewriter {
 public:
  Rewriter(const Dynamism& dynamism, const BucketOf& bucket_of, const AddTable& add_table)
      : dynamism_(dynamism), bucket_of_(bucket_of), add_table_(add_table) {}

  Paddeds Run(const Region& function, const Paddeds& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      // The function that produced the argument may have used other buckets.
      Padded x = arguments[i];
      if (!dynamism_.empty() && !KeepsItsBucket(function.arguments[i], function))
        x = Arranged(x, Rebucketed(x.layout, bucket_of_));
      Define(function.arguments[i], dynamism_.is_poisonous() ? Poisoned(x) : x);
    }
    return RewriteAll(function);
  }

 private:
  // A vector of integers whose length reaches no float and no result may have any bound. Labels
  // that are shifted by one would otherwise enter the next bucket before their tokens do.
  bool KeepsItsBucket(const Value& argument, const Region& function) const {
    auto is_integer = [](const Value& x) {
      return c10::isIntegralType(x.dtype(), /*includeBool=*/false);
    };
    auto is_as_long = [&](const Value& x) {
      return std::ranges::any_of(Range(0, x.rank()), [&](int64_t dim) {
        return dynamism_.Pads(x, dim) && x.size(dim) == argument.numel();
      });
    };
    if (!is_integer(argument) || !is_as_long(argument)) return false;
    return std::ranges::none_of(function.results, is_as_long) &&
           std::ranges::none_of(AllValuesOf(function), [&](const Value* x) {
             return !is_integer(*x) && x->dtype() != DType::Bool && is_as_long(*x);
           });
  }

  Paddeds RewriteAll(const Region& region) {
    for (const Instruction& instruction : region.instructions) {
      Paddeds results =
          IsPaddedLoop(instruction) ? RewriteLoop(instruction) : RewriteOne(instruction);
      for (size_t i = 0; i < results.size(); ++i) Define(instruction.results[i], results[i]);
    }
    return Find(region.results);
  }

  // A loop's state keeps one layout in all rounds. That layout is compact, so that the body can
  // slice the state without rearranging it.
  Paddeds RewriteLoop(const Instruction& loop) {
    std::vector<Layout> layouts;
    for (const Value& result : loop.results) {
      for (Axis& axis : layouts.emplace_back(Wanted(result))) axis = axis.Compacted();
    }
    auto as_state = [&](const Paddeds& values) {
      Values state;
      for (size_t i = 0; i < values.size(); ++i)
        state.push_back(Arranged(values[i], layouts[i]).value);
      return state;
    };
    auto run = [&](const Region& region, const Values& state) {
      for (size_t i = 0; i < state.size(); ++i) Define(region.arguments[i], {state[i], layouts[i]});
      return RewriteAll(region);
    };
    Values last = While(
        as_state(Find(loop.operands)),
        [&](const Values& state) { return run(loop.regions[0], state)[0].value; },
        [&](const Values& state) { return as_state(run(loop.regions[1], state)); },
        std::any_cast<Loop>(loop.attributes.details));
    Paddeds results;
    for (size_t i = 0; i < last.size(); ++i) results.push_back({last[i], layouts[i]});
    return results;
  }

  Paddeds RewriteOne(const Instruction& instruction) {
    Rewriting op = RewritingOf(instruction);
    op.wanted = Wanted(instruction.results.back());
    op.varies = dynamism_.Varies(instruction);
    auto is_empty = [](const Value& value) { return value.numel() == 0; };
    bool has_elements = std::ranges::none_of(instruction.operands, is_empty) &&
                        std::ranges::none_of(instruction.results, is_empty);
    bool is_dynamic = op.varies || IsDynamic(op.wanted) ||
                      std::ranges::any_of(op.operands, IsDynamic, &Padded::layout);
    Rule rule = FindRule(instruction);
    return rule && is_dynamic && has_elements ? rule(op) : RepeatExactly(op);
  }

  static Paddeds RepeatExactly(const Rewriting& op) {
    Values operands = Unpadded(op.operands, op.instruction.operands);
    Paddeds results;
    for (const Value& result : op.Repeat(operands, TypesOf(op.instruction.results))) {
      results.push_back({result, Exact(result.shape())});
    }
    return results;
  }

  static Values Unpadded(const Paddeds& values, const Values& originals) {
    Values exact;
    for (size_t i = 0; i < values.size(); ++i) {
      exact.push_back(Arranged(values[i], Exact(originals[i].shape())).value);
    }
    return exact;
  }

  Rewriting RewritingOf(const Instruction& instruction) {
    Rewriting op{instruction, Find(instruction.operands), add_table_};
    for (const Region& region : instruction.regions) {
      op.bodies.emplace_back(
          [this, &region](const Values& arguments) { return Inline(region, arguments); });
    }
    return op;
  }

  // Emits a copy of a nested region, with exact shapes.
  Values Inline(const Region& region, const Values& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      values_[region.arguments[i].id] = {arguments[i], Exact(arguments[i].shape())};
    }
    for (const Instruction& instruction : region.instructions) {
      Paddeds results = RepeatExactly(RewritingOf(instruction));
      for (size_t i = 0; i < results.size(); ++i) values_[instruction.results[i].id] = results[i];
    }
    return Unpadded(Find(region.results), region.results);
  }

  // Returns the layout that a value should have. A dynamic dimension will probably be combined with
  // an earlier one of the same size, so it takes that one's axis.
  Layout Wanted(const Value& original) const {
    Layout layout = dynamism_.LayoutOf(original, bucket_of_);
    for (Axis& axis : layout) {
      auto earlier = axes_.find(axis.size());
      if (axis.is_dynamic() && earlier != axes_.end()) axis = earlier->second;
    }
    return layout;
  }

  // Records the padded form of `original`. Whatever layout a rule returned, only the dynamic
  // dimensions end up padded.
  void Define(const Value& original, Padded x) {
    Layout wanted = Wanted(original);
    for (int64_t dim = 0; dim < original.rank(); ++dim) {
      if (x.layout[dim].is_dynamic() != wanted[dim].is_dynamic())
        x = Arranged(std::move(x), dim, wanted[dim]);
      if (wanted[dim].is_dynamic()) axes_.try_emplace(original.size(dim), x.layout[dim]);
    }
    values_[original.id] = std::move(x);
  }

  Paddeds Find(const Values& originals) const {
    Paddeds found;
    for (const Value& original : originals) found.push_back(values_.at(original.id));
    return found;
  }

  const Dynamism& dynamism_;
  const BucketOf& bucket_of_;
  const AddTable& add_table_;
  std::unordered_map<int, Padded> values_;
  std::unordered_map<int64_t, Axis> axes_;
};

}  // namespace

std::vector<Padded> Rewrite(const Region& function, const Dynamism& dynamism,
                            const BucketOf& bucket_of, const AddTable& add_table,
                            const std::vector<Padded>& arguments) {
  return Rewriter(dynamism, bucket_of, add_table).Run(function, arguments);
}

}  // namespace torch_tpu::padding
