#include "padding_policy/splitter.h"

#include <algorithm>

namespace torch_tpu::graph {
namespace {

// Shorter recordings compile faster whole than in pieces.
constexpr int kShortestSplit = 32;
// Fewer stable ops between two moving ones are not worth an execution of their own.
constexpr int kShortestStableRun = 8;
constexpr size_t kSeriesPerKey = 4;
// A loop's first steps often differ from the later ones, and padding takes some to set in.
constexpr int kPatience = 2;

std::vector<int> CutAround(const std::vector<bool>& moving) {
  std::vector<int> ends;
  int count = static_cast<int>(moving.size());
  for (int i = 0; i < count; ++i) {
    if (!moving[i]) continue;
    int stable_since = ends.empty() ? 0 : ends.back();
    if (i - stable_since >= kShortestStableRun) {
      ends.push_back(i);
    } else if (!ends.empty()) {
      ends.pop_back();
    }
    ends.push_back(i + 1);
  }
  if (ends.empty() || ends.back() != count) ends.push_back(count);
  return ends;
}

}  // namespace

std::vector<int> Splitter::Split(const Recording& recording, const Hash& buckets) {
  int count = static_cast<int>(recording.nodes.size());
  if (count < kShortestSplit) return {count};

  Hash ops = buckets;
  std::vector<KernelRef> kernels;
  for (const Node& node : recording.nodes) {
    ops.Add(node.kernel->op);
    kernels.push_back(node.kernel);
  }
  auto distance = [&](const Series& series) {
    int differing = 0;
    for (int i = 0; i < count; ++i) differing += series.kernels[i]->id != kernels[i]->id;
    return differing;
  };

  std::vector<Series>& known = series_[ops];
  auto nearest = std::ranges::min_element(known, {}, distance);
  // When most ops change, as with another batch size, there is little to keep.
  if (nearest == known.end() || distance(*nearest) > count / 2) {
    if (known.size() == kSeriesPerKey) known.erase(known.begin());
    known.push_back({.kernels = std::move(kernels), .moving = std::vector<bool>(count)});
    return {count};
  }
  // The same recording twice in a row has stopped moving.
  if (distance(*nearest) == 0) return {count};

  for (int i = 0; i < count; ++i) {
    if (nearest->kernels[i]->id != kernels[i]->id) nearest->moving[i] = true;
  }
  nearest->kernels = std::move(kernels);
  if (++nearest->changes <= kPatience) return {count};
  return CutAround(nearest->moving);
}

}  // namespace torch_tpu::graph
