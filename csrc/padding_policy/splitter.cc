#include "padding_policy/splitter.h"

#include <algorithm>

namespace torch_tpu::padding_policy {
namespace {

// Shorter recordings compile faster whole than in pieces.
constexpr int kShortestSplit = 32;
// Fewer stable ops between two changing ones are not worth an execution of their own.
constexpr int kShortestStableRun = 8;
constexpr size_t kTracksPerKey = 4;
// A loop's first steps often differ from the later ones, and padding takes a few steps to set in.
constexpr int kChangesBeforeSplit = 2;

std::vector<int> EndsAround(const std::vector<bool>& changing) {
  std::vector<int> ends;
  int count = static_cast<int>(changing.size());
  for (int i = 0; i < count; ++i) {
    if (!changing[i]) continue;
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
  auto distance = [&](const Track& track) {
    int differing = 0;
    for (int i = 0; i < count; ++i) differing += track.kernels[i]->id != kernels[i]->id;
    return differing;
  };

  std::vector<Track>& known = tracks_[ops];
  auto nearest = std::ranges::min_element(known, {}, distance);
  // When most ops change, as with another batch size, there is little to keep.
  if (nearest == known.end() || distance(*nearest) > count / 2) {
    if (known.size() == kTracksPerKey) known.erase(known.begin());
    known.push_back({.kernels = std::move(kernels), .changing = std::vector<bool>(count)});
    return {count};
  }
  // The same recording twice in a row has stopped changing.
  if (distance(*nearest) == 0) return {count};

  for (int i = 0; i < count; ++i) {
    if (nearest->kernels[i]->id != kernels[i]->id) nearest->changing[i] = true;
  }
  nearest->kernels = std::move(kernels);
  if (++nearest->changes <= kChangesBeforeSplit) return {count};
  return EndsAround(nearest->changing);
}

}  // namespace torch_tpu::padding_policy
