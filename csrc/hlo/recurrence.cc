#include "hlo/recurrence.h"

#include "hlo/elementwise.h"

namespace torch_tpu::hlo {
namespace {

Values StartsOfElement(const Value& sequence, const Value& position) {
  Values starts(sequence.rank(), Constant(0, DType::Int));
  starts[0] = position;
  return starts;
}

Values ElementsAt(const Values& sequences, const Value& position) {
  Values elements;
  for (const Value& sequence : sequences) {
    Dims sizes = WithSize(sequence.shape(), 0, 1);
    elements.push_back(
        Squeeze(DynamicSlice(sequence, StartsOfElement(sequence, position), sizes), 0));
  }
  return elements;
}

Value WithElement(const Value& sequence, const Value& position, const Value& element) {
  return DynamicUpdateSlice(sequence, Unsqueeze(element, 0), StartsOfElement(sequence, position));
}

// The types of a step's outputs are known only once the step has been emitted, so this emits it
// into a region that nothing uses.
std::vector<Type> OutputTypes(const Values& state, const Values& sequences,
                              const RecurrenceStep& step) {
  Region trial = Function::Current().BuildRegion({{{}, DType::Int}}, [&](const Values& position) {
    return step(position[0], state, ElementsAt(sequences, position[0])).outputs;
  });
  return TypesOf(trial.results);
}

}  // namespace

Stepped Recur(const Values& initial, const Values& sequences, bool reverse,
              const RecurrenceStep& step) {
  int64_t length = sequences.at(0).size(0);
  // Only a constant outside the loop can become a runtime scalar when the length changes.
  Value count = Constant(length, DType::Int);

  // The loop carries the state, then the stacked outputs, then the number of steps so far.
  Values carried = initial;
  for (const Type& type : OutputTypes(initial, sequences, step))
    carried.push_back(Constant(0, type.dtype, Join({length}, type.shape)));
  carried.push_back(Constant(0, DType::Int));
  auto unpack = [&](const Values& all) {
    auto outputs = all.begin() + std::ssize(initial);
    return Stepped{{all.begin(), outputs}, {outputs, all.end() - 1}};
  };

  auto advance = [&](const Values& all) {
    auto [state, stacks] = unpack(all);
    Value position = reverse ? count - 1 - all.back() : all.back();
    auto [next, outputs] = step(position, state, ElementsAt(sequences, position));
    for (size_t i = 0; i < outputs.size(); ++i)
      next.push_back(WithElement(stacks[i], position, outputs[i]));
    next.push_back(all.back() + 1);
    return next;
  };
  return unpack(While(carried, [&](const Values& all) { return all.back() < count; }, advance,
                      {.least_rounds = length, .takes_padding = true}));
}

}  // namespace torch_tpu::hlo
