#include "padding/layout.h"

#include <algorithm>

#include "hlo/shape.h"

namespace torch_tpu::padding {

Axis Axis::Fixed(int64_t size) {
  Axis axis;
  axis.Append({size, size, /*is_dynamic=*/false});
  return axis;
}

Axis Axis::Dynamic(int64_t size, int64_t bound) {
  Axis axis;
  axis.Append({size, bound, /*is_dynamic=*/true});
  return axis;
}

void Axis::Append(const Factor& factor) {
  if (!factor.is_dynamic && !factors_.empty() && !factors_.back().is_dynamic) {
    factors_.back().bound = factors_.back().size *= factor.size;
  } else if (factor.bound != 1) {
    factors_.push_back(factor);
  }
}

int64_t Axis::size() const {
  int64_t product = 1;
  for (const Factor& factor : factors_) product *= factor.size;
  return product;
}

int64_t Axis::bound() const {
  int64_t product = 1;
  for (const Factor& factor : factors_) product *= factor.bound;
  return product;
}

bool Axis::is_dynamic() const { return std::ranges::any_of(factors_, &Factor::is_dynamic); }

bool Axis::is_compact() const {
  return factors_.empty() ||
         std::ranges::none_of(factors_.begin() + 1, factors_.end(), &Factor::is_dynamic);
}

Axis Axis::Compacted() const { return is_dynamic() ? Dynamic(size(), bound()) : *this; }

Layout Exact(const Dims& shape) {
  Layout layout;
  for (int64_t size : shape) layout.push_back(Axis::Fixed(size));
  return layout;
}

Dims Bounds(const Layout& layout) {
  Dims bounds;
  for (const Axis& axis : layout) bounds.push_back(axis.bound());
  return bounds;
}

bool IsDynamic(const Layout& layout) { return std::ranges::any_of(layout, &Axis::is_dynamic); }

Hash HashOf(const Layout& layout) {
  Hash hash;
  for (const Axis& axis : layout) {
    hash.Add(axis.factors().size());
    for (auto [size, bound, is_dynamic] : axis.factors())
      hash.Add(size).Add(is_dynamic ? bound : 0);
  }
  return hash;
}

Axis Merged(const Layout& layout) {
  Axis merged;
  for (const Axis& axis : layout) {
    for (const Axis::Factor& factor : axis.factors()) merged.Append(factor);
  }
  return merged;
}

std::optional<Layout> Split(const Axis& axis, const Dims& sizes) {
  std::vector<Axis::Factor> factors = axis.factors();
  auto next = factors.begin();
  Layout layout;
  for (int64_t size : sizes) {
    Axis& part = layout.emplace_back();
    while (part.size() < size) {
      int64_t missing = size / part.size();
      if (missing % next->size == 0) {
        part.Append(*next++);
      } else if (!next->is_dynamic && next->size % missing == 0) {
        part.Append({missing, missing, /*is_dynamic=*/false});
        next->bound = next->size /= missing;
      } else {
        return std::nullopt;
      }
    }
  }
  return layout;
}

std::vector<std::pair<Dims, Dims>> ReshapeGroups(const Dims& from, const Dims& to) {
  std::vector<std::pair<Dims, Dims>> groups;
  for (int64_t i = 0, j = 0; j < std::ssize(to);) {
    Dims inputs;
    Dims outputs = {j++};
    auto excess = [&] {
      return Product(hlo::Pick(to, outputs)) - Product(hlo::Pick(from, inputs));
    };
    while (excess() != 0) {
      if (excess() > 0) {
        inputs.push_back(i++);
      } else {
        outputs.push_back(j++);
      }
    }
    groups.emplace_back(inputs, outputs);
  }
  return groups;
}

Layout Rebucketed(const Layout& layout, const BucketOf& bucket_of) {
  Layout rebucketed;
  for (const Axis& old : layout) {
    Axis& axis = rebucketed.emplace_back();
    for (auto [size, bound, is_dynamic] : old.factors())
      axis.Append({size, is_dynamic ? bucket_of(size) : bound, is_dynamic});
  }
  return rebucketed;
}

void ForEachRun(const Layout& layout,
                const std::function<void(int64_t exact, int64_t padded, int64_t count)>& visit) {
  Axis all = Merged(layout);
  std::vector<Axis::Factor> outer = all.factors();
  int64_t count = 1;
  int64_t room = 1;
  // A run spans the inner factors, up to and including the innermost one that has padding.
  for (; !outer.empty() && count == room; outer.pop_back()) {
    count *= outer.back().size;
    room *= outer.back().bound;
  }
  for (int64_t run = 0, runs = all.size() / count; run < runs; ++run) {
    int64_t start = 0;
    int64_t rest = run;
    int64_t stride = room;
    for (auto factor = outer.rbegin(); factor != outer.rend(); ++factor) {
      start += rest % factor->size * stride;
      rest /= factor->size;
      stride *= factor->bound;
    }
    visit(run * count, start, count);
  }
}

}  // namespace torch_tpu::padding
