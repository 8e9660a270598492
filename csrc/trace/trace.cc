#include "trace/trace.h"

#include <ATen/MemoryOverlap.h>
#include <c10/util/ScopeExit.h>

#include "device/tensor.h"
#include "trace/call.h"
#include "trace/geometry.h"
#include "trace/result_strides.h"

namespace torch_tpu::trace {
namespace {

using hlo::Value;

thread_local Trace* current = nullptr;

Value Contents(const at::Tensor& placeholder) {
  const device::Storage& state = device::StateOf(placeholder);
  TORCH_CHECK(!state.data, "it uses a tensor that is not among its arguments");
  return state.traced ? *state.traced : Value{};
}

View ViewOf(const at::Tensor& placeholder, const Value& contents) {
  return {GeometryOf(placeholder), contents.defined() ? &contents.type : nullptr};
}

// Applies the tensor's conjugate and negative bits. Each is its own inverse, so this serves both
// reading and writing.
Value ApplyBits(const at::Tensor& tensor, Value value) {
  if (tensor.is_conj()) value = hlo::Conj(value);
  return tensor.is_neg() ? -value : value;
}

bool IsComplexHalf(const at::Tensor& tensor) { return tensor.scalar_type() == DType::ComplexHalf; }

bool HoldsDoubles(const at::Tensor& tensor) {
  return device::IsTpu(tensor) && c10::toRealValueType(tensor.scalar_type()) == DType::Double;
}

Value UnpackComplexHalf(const Value& bits) {
  Value parts = hlo::Convert(hlo::Bitcast(bits, DType::Half), DType::Float);
  return hlo::Complex(hlo::At(parts, -1, 0), hlo::At(parts, -1, 1));
}

Value PackComplexHalf(const Value& x) {
  Value parts = hlo::Convert(hlo::Stack({hlo::Real(x), hlo::Imag(x)}, -1), DType::Half);
  return hlo::Bitcast(parts, DType::UInt32);
}

// A reduction with no dtype of its own computes in the dtype of its out= argument.
void InheritOutDType(const Overload& overload, c10::ArrayRef<c10::IValue> arguments,
                     Stack& inputs) {
  std::optional<int> dtype = overload.implementation->schema.argumentIndexWithName("dtype");
  if (dtype && inputs[*dtype].isNone() && arguments.size() == inputs.size() + 1) {
    inputs[*dtype] = arguments.back().toTensor().scalar_type();
  }
}

}  // namespace

Trace::Trace(c10::DeviceIndex device) : device_(device) {
  context_.precision = MatmulPrecision();
  current = this;
  lower::Context::Current() = &context_;
}

Trace::~Trace() {
  current = nullptr;
  lower::Context::Current() = nullptr;
}

Trace* Trace::Current() { return current; }

void Trace::SetRuntimeOffset(const at::Tensor& placeholder, Value offset) {
  offsets_[placeholder.unsafeGetTensorImpl()] = std::move(offset);
}

Value Trace::OffsetOf(const at::Tensor& placeholder) const {
  auto found = offsets_.find(placeholder.unsafeGetTensorImpl());
  return found == offsets_.end() ? Value{} : found->second;
}

Value Trace::Read(const at::Tensor& placeholder) const {
  Value value =
      hlo::Constant(0, device::StoredDType(placeholder.scalar_type()), placeholder.sizes().vec());
  if (placeholder.numel() > 0) {
    Value contents = Contents(placeholder);
    value = ViewOf(placeholder, contents).Read(contents, OffsetOf(placeholder));
  }
  return ApplyBits(placeholder, IsComplexHalf(placeholder) ? UnpackComplexHalf(value) : value);
}

void Trace::Write(const at::Tensor& placeholder, Value value) const {
  if (placeholder.numel() == 0) return;
  value = IsComplexHalf(placeholder)
              ? PackComplexHalf(ApplyBits(placeholder, hlo::Convert(value, DType::ComplexFloat)))
              : ApplyBits(placeholder, hlo::Convert(value, placeholder.scalar_type()));
  Value contents = Contents(placeholder);
  device::StateOf(placeholder).traced = std::make_unique<Value>(
      ViewOf(placeholder, contents).Write(contents, value, OffsetOf(placeholder)));
}

std::vector<at::Tensor> Trace::Run(const Overload& overload, c10::ArrayRef<c10::IValue> arguments,
                                   const NextScalar& next_scalar) {
  Stack inputs = arguments.slice(0, overload.implementation->schema.arguments().size()).vec();
  InheritOutDType(overload, arguments, inputs);
  std::vector<Result> results = Compute(overload, inputs, next_scalar);

  std::vector<std::pair<c10::IValue, bool>> targets;
  for (size_t index : overload.written) {
    ForEachLeaf(arguments[index], [&](const c10::IValue& leaf) {
      targets.emplace_back(leaf, overload.schema.arguments()[index].is_out());
    });
  }
  TORCH_CHECK(results.size() >= targets.size(), overload.schema.name(), " has ", results.size(),
              " results, but was given ", targets.size(), " tensors to write to");
  size_t fresh_count = results.size() - targets.size();
  std::vector<at::Tensor> fresh;
  fresh.reserve(fresh_count);
  for (size_t i = 0; i < fresh_count; ++i) fresh.push_back(NewPlaceholder(results[i]));
  for (size_t i = 0; i < targets.size(); ++i) {
    const Result& result = results[fresh_count + i];
    if (!result.value.defined()) continue;
    const auto& [target, is_out] = targets[i];
    if (is_out && !overload.casts_out && result.value.dtype() != target.toTensor().scalar_type()) {
      throw Refusal("its out= tensor has another dtype than its result");
    }
    if (!overload.implementation->traits().writes_expanded) {
      at::assert_no_internal_overlap(target.toTensor());
    }
    Store(target.toTensor(), result, is_out);
  }
  return fresh;
}

std::vector<Trace::Result> Trace::Compute(const Overload& overload, const Stack& inputs,
                                          const NextScalar& next_scalar) {
  const Implementation& implementation = *overload.implementation;
  std::vector<at::Tensor> expected = RunMeta(implementation, inputs);
  context_.op_name =
      implementation.schema.name().substr(implementation.schema.name().find(':') + 2);
  context_.result_types.clear();
  for (const at::Tensor& tensor : expected) {
    context_.result_types.push_back({tensor.sizes().vec(), tensor.scalar_type()});
  }

  std::vector<Result> results;
  try {
    if (!expected.empty() &&
        std::ranges::all_of(expected, [](auto& t) { return t.numel() == 0; })) {
      for (const Type& type : context_.result_types) {
        results.push_back({hlo::Constant(0, type.dtype, type.shape)});
      }
    } else {
      results =
          implementation.op ? Lower(overload, inputs, next_scalar) : Decompose(overload, inputs);
    }
    for (size_t i = 0; i < expected.size(); ++i) {
      // PyTorch leaves empty those results that were not asked for.
      Type type{expected[i].sizes().vec(), expected[i].scalar_type()};
      Value value = expected[i].numel() == 0 ? hlo::Constant(0, type.dtype, type.shape)
                                             : hlo::Convert(results.at(i).value, type.dtype);
      results.at(i) = {hlo::Reshape(value, type.shape), expected[i].strides().vec()};
    }
  } catch (const c10::Error& error) {
    throw Refusal(error.msg());
  } catch (const std::out_of_range& error) {
    throw Refusal(error.what());
  }
  return results;
}

std::vector<Trace::Result> Trace::Lower(const Overload& overload, const Stack& inputs,
                                        const NextScalar& next_scalar) {
  const lower::Op& op = *overload.implementation->op;
  std::vector<at::Tensor> tensors = TensorsIn(inputs);
  DType precision = std::ranges::any_of(tensors, HoldsDoubles) ? DType::Double : DType::Float;
  lower::Arguments arguments;
  for (size_t i = 0; i < inputs.size(); ++i) {
    arguments.push_back(ToArgument(overload, i, inputs[i], next_scalar, precision));
  }
  if (!tensors.empty()) {
    context_.first_is_contiguous = tensors[0].is_contiguous();
    lower::RequireDType(tensors[0].scalar_type(), op.dtypes);
    TORCH_CHECK(op.traits.takes_complex32 || std::ranges::none_of(tensors, IsComplexHalf),
                "it has no lowering for complex32");
  }
  std::vector<Result> results;
  for (const Value& value : op.lowering.call(arguments)) {
    results.push_back({value, ResultStrides(op.traits.strides, value.shape(), inputs)});
  }
  return results;
}

std::vector<Trace::Result> Trace::Decompose(const Overload& overload, const Stack& inputs) {
  // Python gets copies, because a view that it took of a placeholder would lose the runtime offset.
  Stack copies = MapTensors(inputs, [&](const at::Tensor& tensor) {
    TORCH_CHECK(!IsComplexHalf(tensor), "it takes complex32");
    return device::IsTpu(tensor) ? NewPlaceholder({Read(tensor), device::DenseStrides(tensor)})
                                 : tensor;
  });
  const Implementation& implementation = *overload.implementation;

  thread_local std::vector<const Implementation*> active;
  TORCH_CHECK(std::ranges::count(active, &implementation) < 4, "its decomposition calls itself");
  active.push_back(&implementation);
  auto leave = c10::make_scope_exit([] { active.pop_back(); });

  std::vector<Result> results;
  for (const at::Tensor& tensor : implementation.decomposition(implementation.schema, copies)) {
    TORCH_CHECK(!tensor.defined() || device::IsTpu(tensor), "it leaves the device");
    TORCH_CHECK(!tensor.defined() || !IsComplexHalf(tensor), "it returns complex32");
    results.push_back(tensor.defined() ? Result{Read(tensor), device::DenseStrides(tensor)}
                                       : Result{});
  }
  return results;
}

lower::Argument Trace::ToArgument(const Overload& overload, size_t index, const c10::IValue& input,
                                  const NextScalar& next_scalar, DType precision) const {
  auto to_value = [&](const c10::IValue& leaf) -> Value {
    if (leaf.isNone() || (leaf.isTensor() && !leaf.toTensor().defined())) return {};
    if (leaf.isTensor() && device::IsTpu(leaf.toTensor())) return Read(leaf.toTensor());
    c10::Scalar number = ScalarIn(leaf);
    DType dtype = leaf.isTensor() ? leaf.toTensor().scalar_type() : number.type();
    Value value = next_scalar ? next_scalar(dtype)
                              : hlo::Constant(RoundSubnormalUp(number, precision), dtype);
    value.weak = !leaf.isTensor() || leaf.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    return value;
  };

  if (input.isIntList()) return input.toIntVector();
  if (input.isDoubleList()) return input.toDoubleVector();
  if (input.isBoolList()) {
    Dims flags;
    ForEachLeaf(input, [&](const c10::IValue& flag) { flags.push_back(flag.toBool()); });
    return flags;
  }
  if (input.isList()) {
    hlo::Values values;
    ForEachLeaf(input, [&](const c10::IValue& leaf) { values.push_back(to_value(leaf)); });
    return values;
  }
  if (input.isString()) return input.toStringRef();
  if (input.isScalar() && !IsRuntimeScalar(overload, index, input)) return input.toScalar();
  Value value = input.isScalar() || input.isTensor() ? to_value(input) : Value{};
  return value.defined() ? lower::Argument(value) : std::monostate{};
}

void Trace::Store(const at::Tensor& target, const Result& result, bool is_out) const {
  const Value& value = result.value;
  TORCH_CHECK(c10::canCast(value.dtype(), target.scalar_type()), "result type ", value.dtype(),
              " can't be cast to the desired output type ", target.scalar_type());
  if (is_out) device::ResizeOutput(target, value.shape(), result.strides);
  TORCH_CHECK(target.sizes() == value.shape(), "output with shape ", target.sizes(),
              " doesn't match the broadcast shape ", c10::IntArrayRef(value.shape()));
  Write(target, value);
}

at::Tensor Trace::NewPlaceholder(const Result& result) const {
  if (!result.value.defined()) return {};
  at::Tensor tensor =
      device::NewTensor(device_, result.value.dtype(), result.value.shape(), result.strides);
  Write(tensor, result.value);
  return tensor;
}

}  // namespace torch_tpu::trace
