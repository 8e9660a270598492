#include "trace/call.h"

#include <ATen/Context.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/DefaultDtype.h>

#include <bit>

#include "device/runtime.h"
#include "device/tensor.h"

namespace torch_tpu::trace {
namespace {

thread_local std::optional<lower::Precision> thread_precision;

// What kind of leaf comes next in a key.
enum Tag : uint8_t { kNone, kList, kTensor, kHostTensor, kScalar, kString };

[[noreturn]] void ThrowDeviceMismatch(const c10::Device& first, const c10::Device& second) {
  TORCH_CHECK(false,
              "Expected all tensors to be on the same device, but found at least two "
              "devices, ",
              first, " and ", second, "!");
}

}  // namespace

std::vector<at::Tensor> TensorsIn(c10::ArrayRef<c10::IValue> arguments) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& argument : arguments) {
    ForEachLeaf(argument, [&](const c10::IValue& leaf) {
      if (leaf.isTensor() && leaf.toTensor().defined()) tensors.push_back(leaf.toTensor());
    });
  }
  return tensors;
}

Stack MapTensors(c10::ArrayRef<c10::IValue> arguments,
                 const std::function<at::Tensor(const at::Tensor&)>& replace) {
  Stack mapped;
  for (const c10::IValue& argument : arguments) {
    if (argument.isList()) {
      c10::impl::GenericList list(argument.toList().elementType());
      for (c10::IValue& element : MapTensors(argument.toListRef(), replace)) {
        list.push_back(std::move(element));
      }
      mapped.emplace_back(std::move(list));
    } else if (argument.isTensor() && argument.toTensor().defined()) {
      mapped.emplace_back(replace(argument.toTensor()));
    } else {
      mapped.push_back(argument);
    }
  }
  return mapped;
}

bool IsRuntimeScalar(const Overload& overload, size_t index, const c10::IValue& leaf) {
  // Decompositions branch on scalars, so they get constants.
  if (!overload.implementation->op) return false;
  if (leaf.isTensor()) return true;
  lower::Binding binding = overload.bindings[index];
  if (binding == lower::Binding::kFactor) {
    return leaf.isBool() ? !leaf.toBool() : !leaf.toScalar().equal(1);
  }
  return binding != lower::Binding::kConstant;
}

c10::Scalar ScalarIn(const c10::IValue& leaf) {
  return leaf.isTensor() ? at::native::_local_scalar_dense_cpu(leaf.toTensor()) : leaf.toScalar();
}

void SetThreadPrecision(std::optional<lower::Precision> precision) { thread_precision = precision; }

lower::Precision MatmulPrecision() {
  if (thread_precision) return *thread_precision;
  // Of the backends that torch.set_float32_matmul_precision sets, this one has all three levels.
  switch (at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL)) {
    case at::Float32Precision::BF16:
      return lower::Precision::kDefault;
    case at::Float32Precision::TF32:
      return lower::Precision::kHigh;
    default:
      return lower::Precision::kHighest;
  }
}

Call::Call(const Overload& overload, c10::ArrayRef<c10::IValue> arguments)
    : overload(overload), arguments(arguments), key(overload.id) {
  key.Add(static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()));
  // Looking up the precision is slow, and pointwise ops do not depend on it.
  if (!overload.is_pointwise) key.Add(static_cast<uint64_t>(MatmulPrecision()));
  std::optional<c10::Device> stranger;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isList()) key.Add(arguments[i].toListRef().size() << 8 | kList);
    if (arguments[i].isTensorList() && overload.Writes(i)) FindRepeats(arguments[i]);
    ForEachLeaf(arguments[i], [&](const c10::IValue& leaf) {
      if (!leaf.isTensor()) return AddHostValue(i, leaf);
      const at::Tensor& tensor = leaf.toTensor();
      if (!tensor.defined()) {
        key.Add(kNone);
      } else if (device::IsTpu(tensor)) {
        AddTensor(tensor, overload.Writes(i));
      } else if (tensor.is_cpu() && tensor.dim() == 0 && !overload.Writes(i)) {
        AddHostValue(i, leaf);
      } else if (tensor.is_cpu() && overload.schema.arguments()[i].name() == "index" &&
                 !operands.empty()) {
        host_index = i;
      } else {
        stranger = tensor.device();
      }
    });
  }
  if (device < 0) device = device::CurrentDevice();
  if (stranger) ThrowDeviceMismatch({device::kTpu, device}, *stranger);
}

void Call::FindRepeats(const c10::IValue& list) {
  std::vector<const c10::StorageImpl*> storages;
  for (const c10::IValue& element : list.toListRef()) {
    const at::Tensor& tensor = element.toTensor();
    if (tensor.has_storage()) storages.push_back(tensor.storage().unsafeGetStorageImpl());
  }
  std::ranges::sort(storages);
  repeats_storage_in_list |= std::ranges::adjacent_find(storages) != storages.end();
}

void Call::AddTensor(const at::Tensor& tensor, bool written) {
  if (device < 0) device = tensor.device().index();
  if (tensor.device().index() != device)
    ThrowDeviceMismatch({device::kTpu, device}, tensor.device());

  Operand operand{&tensor, written};
  if (written && tensor.storage().use_count() > 1) {
    auto shares = [&](const Operand& other) {
      return other.written && other.tensor->storage().is_alias_of(tensor.storage());
    };
    auto* found = std::ranges::find_if(operands, shares);
    if (found != operands.end()) operand.alias = static_cast<int>(found - operands.begin());
  }
  operands.push_back(operand);

  uint64_t flags = static_cast<uint64_t>(tensor.scalar_type()) << 2 | tensor.is_conj() << 1 |
                   static_cast<uint64_t>(tensor.is_neg());
  key.Add(static_cast<uint64_t>(operand.alias) << 32 | flags << 8 | kTensor);
  key.Add(tensor.sizes()).Add(tensor.strides()).Add(tensor.storage().nbytes());
}

void Call::AddHostValue(size_t index, const c10::IValue& leaf) {
  if (leaf.isString()) {
    key.Add(kString).Add(leaf.toStringView());
    return;
  }
  if (!leaf.isTensor() && !leaf.isScalar()) {
    if (leaf.isGenerator()) generator = leaf.toGenerator();
    if (leaf.isDevice() && leaf.toDevice().type() == device::kTpu) {
      device = device::Canonical(leaf.toDevice().index());
    }
    key.Add(kNone);
    return;
  }
  if (leaf.isTensor()) {
    const at::Tensor& tensor = leaf.toTensor();
    key.Add(kHostTensor)
        .Add(static_cast<uint64_t>(tensor.scalar_type()) << 1 |
             tensor.unsafeGetTensorImpl()->is_wrapped_number());
  }
  c10::Scalar number = ScalarIn(leaf);
  bool is_parameter = IsRuntimeScalar(overload, index, leaf);
  key.Add(static_cast<uint64_t>(number.type()) << 9 | is_parameter << 8 | kScalar);
  if (is_parameter) {
    scalars.push_back(number);
  } else {
    auto words = std::bit_cast<std::array<uint64_t, 2>>(Encode(number, number.type()));
    key.Add(words[0]).Add(words[1]);
  }
}

}  // namespace torch_tpu::trace
