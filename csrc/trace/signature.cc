#include "trace/signature.h"

#include <ATen/core/Formatting.h>

#include "base/settings.h"
#include "device/tensor.h"
#include "trace/trace.h"

namespace torch_tpu::trace {
namespace {

using hlo::Value;
using Source = Signature::Source;

Signature::Shape ShapeOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()};
}

tape::Origin OriginOf(const Call& call, const std::vector<OperandState>& states,
                      const Signature& signature) {
  const c10::FunctionSchema& schema = call.overload.schema;
  const char* label = call.overload.implementation->label;
  tape::Origin origin{label ? label : schema.name().substr(schema.name().find("::") + 2)};
  for (size_t i = 0; const Call::Operand& operand : call.operands) {
    // Factories fill a tensor that is new.
    bool is_new = !states[i++].stored && operand.written;
    (is_new ? origin.results : origin.inputs)
        .push_back({operand.tensor->sizes().vec(), operand.tensor->scalar_type()});
  }
  for (const Signature::Shape& shape : signature.fresh) {
    if (shape.dtype != DType::Undefined) origin.results.push_back({shape.sizes, shape.dtype});
  }
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    ForEachLeaf(call.arguments[i], [&](const c10::IValue& leaf) {
      if (leaf.isScalar() && !IsRuntimeScalar(call.overload, i, leaf))
        origin.constants.emplace_back(schema.arguments()[i].name(), c10::str(leaf.toScalar()));
    });
  }
  if (!settings().allows_compilation) origin.site = interpreter().find_site();
  return origin;
}

// Traces one call on placeholders that stand for its operands, and reads off what the call did to
// them.
class Analysis {
 public:
  Analysis(const Call& call, const std::vector<OperandState>& states)
      : call_(call), states_(states), trace_(call.device) {}

  Signature Run() && {
    trace_.context().seed = AddParameter({Source::kSeed}, {{}, DType::UInt64});
    trace_.context().counter = AddParameter({Source::kCounter}, {{}, DType::UInt64});
    Stack arguments = MapTensors(call_.arguments, [&](const at::Tensor& tensor) {
      return device::IsTpu(tensor) ? AddPlaceholder(tensor) : tensor;
    });
    std::vector<at::Tensor> fresh = Lower(arguments);

    for (int i = 0; i < std::ssize(fresh); ++i) {
      signature_.fresh.push_back(ShapeOf(fresh[i]));
      if (fresh[i].defined()) AddResult(fresh[i], {true, i});
    }
    for (int i = 0; i < std::ssize(placeholders_); ++i) {
      const Call::Operand& operand = call_.operands[i];
      if (placeholders_[i].sizes() != operand.tensor->sizes()) {
        signature_.resizes.emplace_back(i, ShapeOf(placeholders_[i]));
      }
      if (operand.written && operand.alias < 0) AddResult(placeholders_[i], {false, i});
    }
    signature_.draws = trace_.context().draws;
    if (!results_.empty() || !trace_.context().checks.empty()) MakeKernel();
    return std::move(signature_);
  }

 private:
  std::vector<at::Tensor> Lower(const Stack& arguments) {
    lower::Context& context = trace_.context();
    context.size = call_.size;
    try {
      int scalars = 0;
      return trace_.Run(call_.overload, arguments, [&](DType dtype) {
        return AddParameter({Source::kScalar, scalars++}, {{}, dtype}, Overflow::kWrap);
      });
    } catch (const Refusal&) {
      if (!context.wanted_size.defined() || !call_.overload.implementation->op) throw;
      signature_.reads_size = true;
      at::Tensor size = device::NewTensor(call_.device, DType::Long, {}, {});
      trace_.Write(size, context.wanted_size);
      return {size};
    }
  }

  Value AddParameter(Source source, Type type, std::optional<Overflow> runtime_scalar = {}) {
    sources_.push_back(source);
    int index = static_cast<int>(sources_.size()) - 1;
    return trace_.function().AddParameter({std::move(type), index, runtime_scalar});
  }

  at::Tensor AddPlaceholder(const at::Tensor& tensor) {
    int index = static_cast<int>(placeholders_.size());
    int alias = call_.operands[index].alias;
    const auto& [stored, runtime_offset] = states_[index];
    size_t bytes = tensor.storage().nbytes();
    at::Tensor placeholder =
        device::SameView(tensor, alias >= 0 ? placeholders_[alias].storage()
                                            : device::NewStorage(call_.device, bytes));
    if (stored && alias < 0) {
      device::StateOf(placeholder).traced =
          std::make_unique<Value>(AddParameter({Source::kStorage, index}, *stored));
    }
    if (runtime_offset) {
      DType dtype = IndexDType(static_cast<int64_t>(bytes - 1) / tensor.element_size() + 1);
      trace_.SetRuntimeOffset(placeholder, AddParameter({Source::kOffset, index}, {{}, dtype}));
    }
    placeholders_.push_back(placeholder);
    return placeholder;
  }

  void AddResult(const at::Tensor& placeholder, Signature::Destination destination) {
    const std::unique_ptr<Value>& contents = device::StateOf(placeholder).traced;
    if (!contents) return;
    const hlo::Parameter* parameter = trace_.function().FindParameter(*contents);
    bool is_unchanged = !destination.is_fresh && parameter &&
                        sources_[parameter->source].kind == Source::kStorage &&
                        sources_[parameter->source].index == destination.index;
    if (is_unchanged) return;
    results_.push_back(*contents);
    signature_.destinations.push_back(destination);
  }

  void MakeKernel() {
    lower::Context& context = trace_.context();
    hlo::Values returned = results_;
    returned.insert(returned.end(), context.verdicts.begin(), context.verdicts.end());
    hlo::Function::Definition definition = trace_.function().Finish(returned);
    for (const hlo::Parameter& parameter : definition.parameters) {
      Source source = sources_[parameter.source];
      source.dtype = parameter.type.dtype;
      source.overflow = parameter.runtime_scalar.value_or(Overflow::kWrap);
      signature_.sources.push_back(source);
      signature_.reads_storage |= source.kind == Source::kStorage;
    }

    tape::Kernel kernel{.definition = std::move(definition.text),
                        .checks = context.checks,
                        .libraries = context.libraries};
    for (size_t i = 0; i < results_.size(); ++i) {
      kernel.results.push_back({std::make_shared<Type>(results_[i].type), Reused(i)});
    }
    kernel.op = call_.overload.id;
    kernel.origin = std::make_shared<tape::Origin>(OriginOf(call_, states_, signature_));
    kernel.body = std::move(definition.body);
    signature_.kernel =
        tape::Complete(std::move(kernel), call_.overload.implementation->block_size);
  }

  // Returns the parameter whose buffer the result could take over, or -1.
  int Reused(size_t result) const {
    auto [is_fresh, operand] = signature_.destinations[result];
    if (is_fresh || states_[operand].stored != results_[result].type) return -1;
    for (int i = 0; i < std::ssize(signature_.sources); ++i) {
      const Source& source = signature_.sources[i];
      if (source.kind == Source::kStorage && source.index == operand) return i;
    }
    return -1;
  }

  const Call& call_;
  const std::vector<OperandState>& states_;
  Trace trace_;
  Signature signature_;
  std::vector<Source> sources_;
  std::vector<at::Tensor> placeholders_;
  hlo::Values results_;
};

}  // namespace

Signature Analyze(const Call& call, const std::vector<OperandState>& states) {
  try {
    return Analysis(call, states).Run();
  } catch (const Refusal& refusal) {
    return {.refusal = refusal.msg()};
  }
}

}  // namespace torch_tpu::trace
