#include "bucket/rewrite.h"

#include <algorithm>
#include <unordered_map>

#include "bucket/rule.h"

namespace torch_tpu::bucket {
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
  explicit Rewriter(const Motion& motion) : motion_(motion) {}

  Paddeds Run(const Region& function, const Paddeds& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      Padded x = Rebucketed(arguments[i]);
      Define(function.arguments[i], motion_.is_poisonous() ? Poisoned(x) : x);
    }
    for (const Instruction& instruction : function.instructions) {
      Paddeds results = RewriteOne(instruction);
      for (size_t i = 0; i < results.size(); ++i) Define(instruction.results[i], results[i]);
    }
    return Find(function.results);
  }

 private:
  // The function that made `x` may have had other buckets.
  Padded Rebucketed(const Padded& x) const {
    Layout layout;
    for (const Axis& old : x.layout) {
      Axis& axis = layout.emplace_back();
      for (auto [size, bound, moves] : old.factors())
        axis.Append({size, moves ? motion_.Bucket(size) : bound, moves});
    }
    return Arranged(x, layout);
  }

  Paddeds RewriteOne(const Instruction& instruction) {
    Site site = SiteOf(instruction);
    site.wanted = Wanted(instruction.results.back());
    site.varies = motion_.Varies(instruction);
    auto is_empty = [](const Value& value) { return value.numel() == 0; };
    bool has_elements = std::ranges::none_of(instruction.operands, is_empty) &&
                        std::ranges::none_of(instruction.results, is_empty);
    bool moves = site.varies || Moves(site.wanted) ||
                 std::ranges::any_of(site.operands, Moves, &Padded::layout);
    Rule rule = FindRule(instruction);
    return rule && moves && has_elements ? rule(site) : RepeatExactly(site);
  }

  static Paddeds RepeatExactly(const Site& site) {
    Values operands = Unpadded(site.operands, site.instruction.operands);
    Paddeds results;
    for (const Value& result : site.Repeat(operands, TypesOf(site.instruction.results))) {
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

  Site SiteOf(const Instruction& instruction) {
    Site site{instruction, Find(instruction.operands)};
    for (const Region& region : instruction.regions) {
      site.bodies.emplace_back(
          [this, &region](const Values& arguments) { return Inline(region, arguments); });
    }
    return site;
  }

  // Nothing is padded inside a region.
  Values Inline(const Region& region, const Values& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      values_[region.arguments[i].id] = {arguments[i], Exact(arguments[i].shape())};
    }
    for (const Instruction& instruction : region.instructions) {
      Paddeds results = RepeatExactly(SiteOf(instruction));
      for (size_t i = 0; i < results.size(); ++i) values_[instruction.results[i].id] = results[i];
    }
    return Unpadded(Find(region.results), region.results);
  }

  // A new dimension will most likely meet an earlier one of its size, so it takes that one's axis.
  Layout Wanted(const Value& original) const {
    Layout layout = motion_.LayoutOf(original);
    for (Axis& axis : layout) {
      auto earlier = axes_.find(axis.size());
      if (axis.moves() && earlier != axes_.end()) axis = earlier->second;
    }
    return layout;
  }

  // Whatever a rule returns, just those dimensions end up padded that have been seen to move.
  void Define(const Value& original, Padded x) {
    Layout wanted = Wanted(original);
    for (int64_t dim = 0; dim < original.rank(); ++dim) {
      if (x.layout[dim].moves() != wanted[dim].moves())
        x = Arranged(std::move(x), dim, wanted[dim]);
      if (wanted[dim].moves()) axes_.try_emplace(original.size(dim), x.layout[dim]);
    }
    values_[original.id] = std::move(x);
  }

  Paddeds Find(const Values& originals) const {
    Paddeds found;
    for (const Value& original : originals) found.push_back(values_.at(original.id));
    return found;
  }

  const Motion& motion_;
  std::unordered_map<int, Padded> values_;
  std::unordered_map<int64_t, Axis> axes_;
};

}  // namespace

std::vector<Padded> Rewrite(const Region& function, const Motion& motion,
                            const std::vector<Padded>& arguments) {
  return Rewriter(motion).Run(function, arguments);
}

}  // namespace torch_tpu::bucket
