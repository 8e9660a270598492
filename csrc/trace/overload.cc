#include "trace/overload.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>

namespace torch_tpu::trace {
namespace {

using c10::Argument;
using c10::FunctionSchema;

bool IsMutable(const Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

std::optional<size_t> ArgumentReturned(const FunctionSchema& schema, const Argument& result) {
  for (size_t i = 0; result.alias_info() && i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias && alias->beforeSets() == result.alias_info()->beforeSets()) return i;
  }
  return std::nullopt;
}

}  // namespace

std::string NameOf(const FunctionSchema& schema) {
  std::string name = schema.name().substr(schema.name().find("::") + 2);
  return schema.overload_name().empty() ? name : name + "." + schema.overload_name();
}

Overload Describe(const std::shared_ptr<const Implementation>& implementation,
                  const FunctionSchema& schema, const std::optional<c10::OperatorHandle>& handle) {
  Overload overload{implementation, schema, handle, Hash().Add(NameOf(schema))};

  // An in-place or out= form writes what the functional one returns; then comes what both mutate.
  const std::vector<Argument>& inputs = implementation->schema.arguments();
  auto both_mutate = [&](size_t i) { return i < inputs.size() && IsMutable(inputs[i]); };
  for (bool shared : {false, true}) {
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      if (IsMutable(schema.arguments()[i]) && both_mutate(i) == shared) {
        overload.written.push_back(i);
      }
    }
  }
  const lower::Traits& traits = implementation->traits();
  std::ranges::copy(traits.hidden_writes, std::back_inserter(overload.written));
  if (implementation->op) overload.bindings = implementation->op->lowering.bindings;
  overload.bindings.resize(schema.arguments().size(), lower::Binding::kConstant);
  for (const Argument& result : schema.returns()) {
    overload.returned.push_back(ArgumentReturned(schema, result));
  }
  overload.is_pointwise = handle && handle->hasTag(at::Tag::pointwise);
  overload.casts_out = overload.is_pointwise || traits.casts_out;
  if (overload.is_pointwise) overload.overlap = Overload::Overlap::kWholeOrNone;
  if (traits.forbids_overlap) overload.overlap = Overload::Overlap::kNone;
  overload.takes_indices = std::ranges::any_of(schema.arguments(), [](const Argument& argument) {
    return *argument.type() == *c10::ListType::ofOptionalTensors();
  });

  return overload;
}

const lower::Traits& Implementation::traits() const {
  static const auto& none = *new lower::Traits;
  return op ? op->traits : none;
}

bool Overload::Writes(size_t argument) const {
  return std::ranges::find(written, argument) != written.end();
}

Overload NewFunction(Decomposition decomposition, tape::BlockSize block_size) {
  static const FunctionSchema schema = torch::jit::parseSchema(
      "tpu::function(Tensor[] inputs, Tensor(a!)[] mutated, Scalar[] scalars) -> Tensor[]");
  static std::atomic<uint64_t> count = 0;
  auto implementation = std::make_shared<const Implementation>(schema, std::nullopt, nullptr,
                                                               std::move(decomposition), nullptr,
                                                               "compiled graph", block_size);
  Overload overload = Describe(implementation, schema, {});
  overload.id.Add(++count);
  return overload;
}

}  // namespace torch_tpu::trace
