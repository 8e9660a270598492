#include "graph/program.h"

#include <unordered_map>

#include "hlo/function.h"
#include "hlo/linear.h"

namespace torch_tpu::graph {
namespace {

using hlo::Value;
using hlo::Values;

// Writes a piece as a main function that calls one function per distinct kernel.
class Assembler {
 public:
  Assembler(const Recording& recording, const Piece& piece, const Demand& demand) {
    program_.provides = demand;
    for (int i = 0; i < std::ssize(piece.inputs); ++i) {
      inputs_.push_back(
          {main_.AddParameter({recording.slots[piece.inputs[i]]->buffer_type(), i}), i});
    }
    std::span wiring(piece.wiring);
    for (size_t i = 0; i < piece.nodes.size(); ++i) {
      const Node& node = piece.nodes[i];
      Call(node, wiring.first(node.operand_count), demand.checks[i]);
      wiring = wiring.subspan(node.operand_count);
    }
  }

  Assembly Finish() && {
    Values outputs;
    std::vector<bool> is_donated(inputs_.size());
    // Backwards, so that a storage's last value gets its old buffer.
    for (int i = static_cast<int>(results_.size()) - 1; i >= 0; --i) {
      if (!program_.provides.results[i]) continue;
      if (int origin = results_[i].origin; origin >= 0 && !is_donated[origin]) {
        is_donated[origin] = true;
        main_.Alias(inputs_[origin].value, outputs.size());
      }
      program_.outputs.push_back(i);
      outputs.push_back(results_[i].value);
    }
    if (!checked_.empty()) outputs.push_back(hlo::Concat(checked_, 0));

    hlo::Function::Definition definition = main_.Finish(outputs);
    for (const hlo::Parameter& parameter : definition.parameters) {
      if (is_donated[parameter.source]) {
        program_.donated.push_back(static_cast<int>(program_.arguments.size()));
      }
      program_.arguments.push_back(parameter.source);
    }
    std::string text = "func.func @main" + definition.text + functions_;
    program_.text_hash.Add(text);
    return {std::move(program_), std::move(text)};
  }

 private:
  struct Wire {
    Value value;
    // The input that this is a later state of, or -1.
    int origin = -1;
    bool recomputed = false;
  };

  void Call(const Node& node, std::span<const int> wiring, bool checks_wanted) {
    const Kernel& kernel = *node.kernel;
    auto wire = [&](int code) -> const Wire& { return code < 0 ? inputs_[~code] : results_[code]; };
    Values operands;
    for (int code : wiring) {
      // XLA would otherwise reuse the forward pass's results, and undo the saving of memory.
      bool isolate = node.recomputes && !wire(code).recomputed && wire(code).value.rank() > 0;
      operands.push_back(isolate ? hlo::OptimizationBarrier(wire(code).value) : wire(code).value);
    }
    std::vector<Type> types;
    types.reserve(kernel.results.size() + kernel.checks.size());
    for (const Kernel::Result& result : kernel.results) types.push_back(*result.type);
    types.insert(types.end(), kernel.checks.size(), {{2}, DType::Long});
    Values values = main_.Emit("func.call", operands, types, {"callee = " + Define(kernel)});

    for (int i = 0; i < node.result_count(); ++i) {
      int overwrites = kernel.results[i].overwrites;
      int origin = overwrites < 0 ? -1 : wire(wiring[overwrites]).origin;
      results_.push_back({values[i], origin, node.recomputes});
    }
    if (checks_wanted) {
      checked_.insert(checked_.end(), values.begin() + node.result_count(), values.end());
    }
  }

  const std::string& Define(const Kernel& kernel) {
    auto [entry, is_new] = names_.try_emplace(kernel.id, "@op" + std::to_string(names_.size()));
    if (is_new) {
      functions_ += "func.func private " + entry->second + kernel.definition;
      for (const std::string& library : kernel.libraries) {
        if (libraries_.insert(library).second) functions_ += library;
      }
    }
    return entry->second;
  }

  hlo::Function main_;
  Program program_;
  std::vector<Wire> inputs_;
  std::vector<Wire> results_;
  Values checked_;
  std::unordered_map<Hash, std::string, Hash::Bucket> names_;
  std::set<std::string_view> libraries_;
  std::string functions_;
};

}  // namespace

Piece::Piece(const Recording& recording, int begin, int end)
    : begin(begin), end(end), nodes(std::span(recording.nodes).subspan(begin, end - begin)) {
  constexpr int kUnseen = std::numeric_limits<int>::max();
  std::vector<int> codes(recording.slots.size(), kUnseen);
  for (const Node& node : nodes) {
    key.Add(node.kernel->id).Add(node.recomputes);
    for (int slot : recording.OperandsOf(node)) {
      if (codes[slot] == kUnseen) {
        codes[slot] = ~static_cast<int>(inputs.size());
        inputs.push_back(slot);
      }
      wiring.push_back(codes[slot]);
      key.Add(codes[slot]);
    }
    for (int i = 0; i < node.result_count(); ++i) {
      codes[node.first_result + i] = static_cast<int>(results.size());
      results.push_back(node.first_result + i);
    }
  }
}

Assembly Assemble(const Recording& recording, const Piece& piece, const Demand& demand) {
  return Assembler(recording, piece, demand).Finish();
}

}  // namespace torch_tpu::graph
