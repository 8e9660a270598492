#include "lower/advanced_index.h"

#include "lower/common.h"

namespace torch_tpu::lower {

AdvancedIndex::AdvancedIndex(const Value& x, const Values& entries) {
  for (int64_t dim = 0; dim < std::ssize(entries); ++dim) {
    if (!entries[dim].defined()) continue;
    dims.push_back(dim);
    Value checked = CheckedIndex(entries[dim], x.size(dim), Negative::kWraps);
    positions.push_back(Convert(checked, IndexDType(x.numel())));
  }
  TPU_REQUIRE(!dims.empty());
  positions = Broadcast(positions);
  shape = Join(positions[0].shape(), Pick(x.shape(), OtherDims(dims, x.rank())));
}

Dims AdvancedIndex::ResultOrder() const {
  bool are_adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  int64_t before = are_adjacent ? dims.front() : 0;
  int64_t count = positions[0].rank();
  return Join(Join(Range(count, count + before), Range(0, count)),
              Range(count + before, std::ssize(shape)));
}

}  // namespace torch_tpu::lower
