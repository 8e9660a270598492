#include "tape/parts.h"

#include <algorithm>
#include <map>

#include "hlo/compile_cost.h"
#include "hlo/copier.h"
#include "hlo/gate.h"
#include "padding/dynamism.h"
#include "tape/layer_order.h"

namespace torch_tpu::tape {
namespace {

using hlo::Instruction;
using hlo::Value;

std::vector<Item> ItemsOf(const Instructions& instructions) {
  Places producers = ProducersOf(instructions);
  std::vector<Item> items;
  for (int i = 0; const Instruction* instruction : instructions) {
    Hash key = Hash().Add(instruction->op).Add(instruction->attributes.text);
    for (const hlo::Values* values : {&instruction->operands, &instruction->results}) {
      for (const Value& value : *values)
        key.Add(value.shape()).Add(static_cast<int>(value.dtype()));
    }
    hlo::ForEachUse(*instruction, [&](const Value& value) {
      auto found = producers.find(value.id);
      if (found == producers.end() || i - found->second > Item::kMostReach) return;
      items[found->second].reach = i - found->second;
    });
    items.push_back({Hash::Bucket()(key), hlo::CompileCost(*instruction), /*reach=*/0});
    ++i;
  }
  return items;
}

// Makes a kernel of one run of instructions after another.
class PartMaker {
 public:
  PartMaker(const Kernel& whole, const Instructions& instructions)
      : whole_(whole), instructions_(instructions), producers_(ProducersOf(instructions)) {
    for (const Value& argument : whole.body.arguments) numbers_[argument.id] = value_count_++;
    for (int i = 0; const Instruction* instruction : instructions) {
      hlo::ForEachUse(*instruction, [&](const Value& value) { last_uses_[value.id] = i; });
      ++i;
    }
    for (int i = 0; const Value& result : whole.body.results) {
      // The first part returns the results that are only operands.
      auto producer = producers_.find(result.id);
      results_by_place_.emplace(producer == producers_.end() ? 0 : producer->second, i++);
    }
  }

  Parts::Part Make(int begin, int end) {
    hlo::Function function;
    hlo::Copier copier;
    Parts::Part part;
    auto take_as_operand = [&](const Value& value) {
      if (copier.Knows(value) || !numbers_.contains(value.id)) return;
      copier.Define({value}, {function.AddParameter({.type = value.type, .name = "operand"})});
      part.operands.push_back(numbers_[value.id]);
    };
    for (int i = begin; i < end; ++i) {
      hlo::ForEachUse(*instructions_[i], take_as_operand);
      copier.Copy(*instructions_[i]);
    }

    Kernel kernel{.libraries = whole_.libraries, .op = whole_.op};
    hlo::Values returned;
    hlo::Values verdicts;
    std::set<int> returned_ids;
    auto add_result = [&](const Value& value, int index, int reused_number) {
      auto reused = std::ranges::find(part.operands, reused_number);
      int reuses =
          reused == part.operands.end() ? -1 : static_cast<int>(reused - part.operands.begin());
      kernel.results.push_back({std::make_shared<Type>(value.type), reuses});
      part.results.push_back(index);
      returned.push_back(value);
      returned_ids.insert(value.id);
    };
    for (auto entry = results_by_place_.lower_bound(begin);
         entry != results_by_place_.lower_bound(end); ++entry) {
      int index = entry->second;
      const Value& value = whole_.body.results[index];
      take_as_operand(value);
      if (index < std::ssize(whole_.results)) {
        add_result(value, index, whole_.results[index].reuses);
      } else {
        kernel.checks.push_back(whole_.checks[index - whole_.results.size()]);
        verdicts.push_back(value);
      }
    }
    for (int i = begin; i < end; ++i) {
      for (const Value& value : instructions_[i]->results) {
        if (last_uses_[value.id] < end || returned_ids.contains(value.id)) continue;
        add_result(value, -1, NumberOfEarlierState(value));
      }
    }
    for (const Value& value : returned) numbers_[value.id] = value_count_++;

    returned.insert(returned.end(), verdicts.begin(), verdicts.end());
    part.kernel = Share(std::move(kernel), function.Finish(copier.Find(returned)));
    return part;
  }

 private:
  // If the value is an earlier part's array after some partial writes, returns that array's number.
  int NumberOfEarlierState(const Value& value) const {
    const Value* state = &value;
    while (!numbers_.contains(state->id)) {
      const Instruction& write = *instructions_[producers_.at(state->id)];
      if (!hlo::WritesPart(write) && write.op != "stablehlo.reshape") return -1;
      state = write.operands.data();
    }
    return state->type == value.type ? numbers_.at(state->id) : -1;
  }

  KernelRef Share(Kernel kernel, hlo::Function::Definition definition) {
    kernel.definition = std::move(definition.text);
    KernelRef& shared = kernels_[IdOf(kernel)];
    if (!shared) {
      kernel.origin = std::make_shared<Origin>(Origin{whole_.origin->op,
                                                      hlo::TypesOf(definition.body.arguments),
                                                      hlo::TypesOf(definition.body.results)});
      // Reports compare the programs of one op, and different parts are not comparable.
      kernel.op.Add(padding::StructureOf(definition.body));
      kernel.body = std::move(definition.body);
      shared = Complete(std::move(kernel), std::nullopt);
    }
    return shared;
  }

  const Kernel& whole_;
  const Instructions& instructions_;
  Places producers_;
  Places last_uses_;
  // The indices of the long kernel's results and verdicts, by the places that compute them.
  std::multimap<int, int> results_by_place_;
  // By id: the numbers of the operands, and of what the parts so far have returned.
  std::unordered_map<int, int> numbers_;
  int value_count_ = 0;
  std::unordered_map<Hash, KernelRef, Hash::Bucket> kernels_;
};

}  // namespace

std::shared_ptr<const Parts> DivideKernel(const Kernel& whole, BlockSize size) {
  if (whole.cost < BlockFinder::kLeastSaving) return nullptr;
  Instructions instructions = InLayerOrder(whole.body);
  BlockFinder finder(ItemsOf(instructions));
  std::vector<Round> known;
  std::vector<Segment> blocks =
      finder.JoinIntoBlocks(0, finder.FindRounds(0, std::ssize(instructions), known), size);
  if (blocks.size() < 2) return nullptr;

  PartMaker maker(whole, instructions);
  auto parts = std::make_shared<Parts>();
  for (int begin = 0; const Segment& block : blocks) {
    parts->parts.push_back(maker.Make(std::exchange(begin, block.end), block.end));
  }
  return parts;
}

void ForEachPart(const Op& op, std::vector<Data*>& results,
                 c10::function_ref<std::span<const DataRef>(const Op&)> append) {
  results.resize(op.kernel->results.size());
  if (!op.kernel->parts) {
    std::ranges::transform(append(op), results.begin(), &DataRef::get);
    return;
  }
  std::vector<Op::Operand> values(op.operands.begin(), op.operands.end());
  std::vector<Op::Operand> operands;
  std::vector<Data*> previous;
  for (const Parts::Part& part : op.kernel->parts->parts) {
    operands.clear();
    previous.clear();
    for (int number : part.operands) operands.push_back(values[number]);
    for (int index : part.results) {
      previous.push_back(index < 0 || op.previous.empty() ? nullptr : op.previous[index]);
    }
    std::span<const DataRef> made =
        append({.kernel = part.kernel,
                .operands = operands,
                .previous = previous,
                .phase = op.phase,
                .trains = op.trains,
                .ends_piece = &part != &op.kernel->parts->parts.back()});
    for (size_t i = 0; i < made.size(); ++i) {
      values.push_back({made[i].get()});
      if (part.results[i] >= 0) results[part.results[i]] = made[i].get();
    }
  }
}

}  // namespace torch_tpu::tape
