#include "execute/program.h"

#include <unordered_map>

#include "execute/donation.h"
#include "hlo/elementwise.h"
#include "hlo/function.h"
#include "hlo/shape.h"
#include "hlo/shardy.h"
#include "hlo/syntax.h"

namespace torch_tpu::execute {
namespace {

using hlo::Value;

// Writes a piece as a main function that calls one function per distinct kernel.
class Assembler {
 public:
  Assembler(const Recording& recording, const Piece& piece, const Demand& demand, bool locates)
      : locates_(locates),
        aliases_(ChooseAliases(piece, demand)),
        has_gates_(
            std::ranges::any_of(piece.nodes, [](const Node& n) { return n.kernel->gate >= 0; })) {
    program_.provides = demand;
    for (int i = 0; i < std::ssize(piece.inputs); ++i) {
      const Data& input = *recording.slots[piece.inputs[i]];
      hlo::Parameter parameter{input.buffer_type(), i};
      if (demand.partition) {
        parameter.attribute =
            hlo::ShardingAttribute(input.sharding(), std::ssize(parameter.type.shape));
      }
      inputs_.push_back({main_.AddParameter(std::move(parameter))});
    }
    std::span wiring(piece.wiring);
    for (size_t i = 0; i < piece.nodes.size(); ++i) {
      const Node& node = piece.nodes[i];
      const Kernel& kernel =
          demand.partition ? *demand.partition->kernels[i]->kernel : *node.kernel;
      Call(node, kernel, wiring.first(node.operand_count), demand.checks[i]);
      wiring = wiring.subspan(node.operand_count);
    }
  }

  Assembly Finish() && {
    hlo::Values outputs;
    std::vector<bool> is_aliased(inputs_.size());
    for (int i = static_cast<int>(results_.size()) - 1; i >= 0; --i) {
      if (!program_.provides.results[i]) continue;
      if (int input = aliases_[i]; input >= 0) {
        is_aliased[input] = true;
        main_.Alias(inputs_[input].value, outputs.size());
      }
      program_.outputs.push_back(i);
      outputs.push_back(results_[i].value);
    }
    program_.verdicts = static_cast<int>(checked_.size());
    if (!checked_.empty()) outputs.push_back(hlo::Concat(checked_, 0));

    hlo::Function::Definition definition = main_.Finish(outputs, AttributesOf(outputs));
    for (const hlo::Parameter& parameter : definition.parameters) {
      if (is_aliased[parameter.source]) {
        program_.aliased.push_back(static_cast<int>(program_.arguments.size()));
      }
      program_.arguments.push_back(parameter.source);
    }
    std::string text = "func.func @main" + definition.text + functions_;
    if (program_.provides.partition) text = hlo::PartitionedModule(text);
    program_.text_hash.Add(text);
    return {std::move(program_), std::move(text)};
  }

 private:
  struct Wire {
    Value value;
    // The checks that the value follows from, as indices into `checked_`. Only gates need them.
    std::set<size_t> checks;
  };

  Wire& WireOf(int code) { return code < 0 ? inputs_[~code] : results_[code]; }

  // The verdicts, which come last, are replicated.
  std::vector<std::string> AttributesOf(const hlo::Values& outputs) const {
    const Demand& demand = program_.provides;
    std::vector<std::string> attributes;
    for (size_t i = 0; demand.partition && i < outputs.size(); ++i) {
      Sharding sharding =
          i < program_.outputs.size() ? demand.shardings[program_.outputs[i]] : Sharding();
      attributes.push_back(hlo::ShardingAttribute(sharding, outputs[i].rank()));
    }
    return attributes;
  }

  void Call(const Node& node, const Kernel& kernel, std::span<const int> wiring,
            bool checks_wanted) {
    hlo::Values operands;
    std::set<size_t> checks;
    for (int code : wiring) {
      operands.push_back(WireOf(code).value);
      checks.insert(WireOf(code).checks.begin(), WireOf(code).checks.end());
    }
    if (kernel.gate >= 0) operands[kernel.gate] = AllPass(checks);
    std::vector<Type> types;
    types.reserve(kernel.results.size() + kernel.checks.size());
    for (const Kernel::Result& result : kernel.results) types.push_back(*result.type);
    types.insert(types.end(), kernel.checks.size(), {{2}, DType::Long});
    hlo::Attributes attributes{"callee = " + Define(kernel), kernel.exposure};
    if (locates_ && node.site)
      attributes.location =
          hlo::syntax::Location(kernel.origin->op, node.site->file, node.site->line);
    hlo::Values values = main_.Emit("func.call", operands, types, std::move(attributes));

    for (size_t i = node.result_count(); checks_wanted && i < values.size(); ++i) {
      if (has_gates_) checks.insert(checked_.size());
      checked_.push_back(values[i]);
    }
    for (int i = 0; i < node.result_count(); ++i) results_.push_back({values[i], checks});
  }

  Value AllPass(const std::set<size_t>& checks) {
    Value& all_pass = all_pass_[checks];
    if (all_pass.defined()) return all_pass;
    all_pass = hlo::Constant(true, DType::Bool);
    for (size_t check : checks) all_pass = all_pass & hlo::HasPassed(checked_[check]);
    return all_pass;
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

  // Whether to write the user's lines into the text.
  bool locates_;
  std::vector<int> aliases_;
  bool has_gates_;
  hlo::Function main_;
  Program program_;
  std::vector<Wire> inputs_;
  std::vector<Wire> results_;
  hlo::Values checked_;
  std::map<std::set<size_t>, Value> all_pass_;
  std::unordered_map<Hash, std::string, Hash::Bucket> names_;
  std::set<std::string_view> libraries_;
  std::string functions_;
};

}  // namespace

Demand Demand::Of(const Piece& piece, const Liveness& liveness) {
  Demand demand;
  for (int slot : piece.results) demand.results.push_back(liveness.IsNeededFrom(slot, piece.end));
  for (const Node& node : piece.nodes) demand.checks.push_back(node.checks_on_device);
  return demand;
}

Assembly Assemble(const Recording& recording, const Piece& piece, const Demand& demand) {
  Assembly assembly = Assembler(recording, piece, demand, /*locates=*/false).Finish();
  // The hash does not cover the user's lines, so that editing the script compiles nothing.
  if (std::ranges::any_of(piece.nodes, &Node::site))
    assembly.stablehlo = Assembler(recording, piece, demand, /*locates=*/true).Finish().stablehlo;
  return assembly;
}

}  // namespace torch_tpu::execute
