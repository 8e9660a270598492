#include "tape/layer_order.h"

#include <algorithm>
#include <numeric>

#include "hlo/copier.h"

namespace torch_tpu::tape {
namespace {

using hlo::Instruction;
using hlo::Value;

// A compiled optimizer goes over all parameters once for each term of its formula. Keeping together
// what is connected finishes one parameter before the next, and leaves a model's order as it is.
Instructions ByComponent(const hlo::Region& function) {
  Instructions instructions;
  for (const Instruction& one : function.instructions) instructions.push_back(&one);
  Places producers = ProducersOf(instructions);
  // Each instruction points to an earlier one of its component, and the first one to itself.
  std::vector<int> earlier(instructions.size());
  std::iota(earlier.begin(), earlier.end(), 0);
  auto first_of = [&](int place) {
    while (earlier[place] != place) place = earlier[place] = earlier[earlier[place]];
    return place;
  };
  for (int i = 0; i < std::ssize(instructions); ++i) {
    hlo::ForEachUse(*instructions[i], [&](const Value& value) {
      auto producer = producers.find(value.id);
      if (producer == producers.end()) return;
      int ours = first_of(i);
      int theirs = first_of(producer->second);
      earlier[std::max(ours, theirs)] = std::min(ours, theirs);
    });
  }
  std::ranges::stable_sort(instructions, {}, [&](const Instruction* instruction) {
    return first_of(static_cast<int>(instruction - function.instructions.data()));
  });
  return instructions;
}

// Moves two kinds of instruction that would keep the layers from being equal. Those that only shape
// a result come last in a graph, and go to the layer that has computed it. Those that give each
// layer its own place in the stream of random numbers go to the front.
Instructions WithStraysMoved(const Instructions& given) {
  Places producers = ProducersOf(given);
  auto producer_of = [&](const Value& value) {
    auto found = producers.find(value.id);
    return found == producers.end() ? -1 : found->second;
  };

  int count = static_cast<int>(given.size());
  std::vector<bool> is_used(count);
  std::vector<bool> shapes_result(count);
  for (int i = count - 1; i >= 0; --i) {
    shapes_result[i] = !is_used[i] && given[i]->operands.size() == 1 && given[i]->regions.empty();
    if (shapes_result[i]) continue;
    hlo::ForEachUse(*given[i], [&](const Value& value) {
      if (int producer = producer_of(value); producer >= 0) is_used[producer] = true;
    });
  }

  constexpr int kFront = -1;
  std::vector<int> places(count);
  auto place_of = [&](const Value& value) {
    int producer = producer_of(value);
    return producer < 0 ? kFront : places[producer];
  };
  for (int i = 0; i < count; ++i) {
    const Instruction& instruction = *given[i];
    bool is_position =
        instruction.results[0].type == Type{{}, DType::UInt64} && instruction.regions.empty() &&
        std::ranges::all_of(instruction.operands, [&](auto& x) { return place_of(x) == kFront; });
    places[i] = is_position ? kFront : i;
    if (shapes_result[i]) places[i] = place_of(instruction.operands[0]);
  }
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return places[i]; });
  Instructions ordered;
  for (int i : order) ordered.push_back(given[i]);
  return ordered;
}

}  // namespace

Places ProducersOf(const Instructions& instructions) {
  Places producers;
  for (int i = 0; const Instruction* instruction : instructions) {
    for (const Value& result : instruction->results) producers[result.id] = i;
    ++i;
  }
  return producers;
}

Instructions InLayerOrder(const hlo::Region& function) {
  return WithStraysMoved(ByComponent(function));
}

}  // namespace torch_tpu::tape
