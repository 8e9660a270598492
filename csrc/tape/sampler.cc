#include "tape/sampler.h"

#include <algorithm>

namespace torch_tpu::tape {
namespace {

// A draw from fewer categories, as of an agent's actions, is not worth a launch of its own.
constexpr int64_t kLeastVocabulary = 4096;
constexpr int kLongestSampler = 64;

bool DrawsToken(const Node& node) {
  const Kernel& kernel = *node.kernel;
  return !kernel.checks.empty() && kernel.origin && kernel.origin->op == "multinomial" &&
         kernel.origin->inputs[0].shape.back() >= kLeastVocabulary;
}

// Returns the first of the longest run of ops up to the draw that follows from a single array.
int BeginOfSampler(const Recording& recording, int draw) {
  int begin = draw;
  std::set<int> inputs;
  for (int i = draw; i >= std::max(draw - kLongestSampler, 0); --i) {
    const Node& node = recording.nodes[i];
    for (int slot : node.results()) inputs.erase(slot);
    for (int slot : recording.OperandsOf(node)) {
      if (!recording.slots[slot]->type().shape.empty()) inputs.insert(slot);
    }
    if (inputs.size() == 1) begin = i;
  }
  return begin;
}

}  // namespace

std::set<int> EndsOfSampler(const Recording& recording) {
  // The rounds of a loop that draws many tokens without a read are blocks already.
  if (std::ranges::count_if(recording.nodes, DrawsToken) != 1) return {};
  auto found = std::ranges::find_if(recording.nodes, DrawsToken);
  int draw = static_cast<int>(found - recording.nodes.begin());
  int begin = BeginOfSampler(recording, draw);
  if (begin == 0) return {};
  return {begin, draw + 1};
}

}  // namespace torch_tpu::tape
