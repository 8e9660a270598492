#include "python/callback.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/complex.h>
#include <torch/csrc/utils/pybind.h>

#include "trace/call.h"

namespace torch_tpu::python {
namespace {

py::object ToPython(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return py::none();
    bool is_scalar = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_scalar ? ToPython(trace::ScalarIn(value)) : py::cast(tensor);
  }
  if (value.isList()) {
    py::list list;
    for (const c10::IValue& element : value.toListRef()) list.append(ToPython(element));
    return std::move(list);
  }
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isComplexDouble()) return py::cast(std::complex<double>(value.toComplexDouble()));
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return py::cast(value.toDevice());
  // A generator is left out: the trace draws from the one that the outermost call was given.
  return py::none();
}

// The dispatcher passes these enums as integers.
py::object ToPython(const c10::Argument& argument, const c10::IValue& value) {
  c10::TypePtr type = argument.real_type();
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (value.isInt()) {
    if (type->kind() == c10::TypeKind::ScalarTypeType) return py::cast(value.toScalarType());
    if (type->kind() == c10::TypeKind::MemoryFormatType) return py::cast(value.toMemoryFormat());
    if (type->kind() == c10::TypeKind::LayoutType)
      return py::module_::import("torch").attr("strided");
  }
  return ToPython(value);
}

std::vector<at::Tensor> ToTensors(const py::object& result) {
  if (!py::isinstance<py::tuple>(result) && !py::isinstance<py::list>(result)) {
    return {result.cast<at::Tensor>()};
  }
  std::vector<at::Tensor> tensors;
  for (py::handle item : result) {
    tensors.push_back(item.is_none() ? at::Tensor() : item.cast<at::Tensor>());
  }
  return tensors;
}

py::object CallWith(const py::function& function, const c10::FunctionSchema& schema,
                    const trace::Stack& inputs) {
  py::list positional;
  py::dict keywords;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (!argument.kwarg_only()) {
      positional.append(ToPython(argument, inputs[i]));
    } else if (!inputs[i].isNone()) {
      keywords[argument.name().c_str()] = ToPython(argument, inputs[i]);
    }
  }
  return function(*positional, **keywords);
}

std::vector<at::Tensor> Invoke(const std::function<py::object()>& call) {
  // The user's autograd, autocast and modes have seen the op already, and must not see its parts.
  using TorchFunction = at::impl::PythonTorchFunctionTLS;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto restore = c10::make_scope_exit(
      [state = TorchFunction::get_disabled_state()] { TorchFunction::set_disabled_state(state); });
  TorchFunction::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);

  py::gil_scoped_acquire gil;
  try {
    return ToTensors(call());
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;  // Such as Ctrl-C.
    TORCH_CHECK(false, py::str(error.value()).cast<std::string>());
  }
}

}  // namespace

trace::Decomposition AsDecomposition(py::function function) {
  // Copying a shared pointer needs no GIL.
  return [shared = std::make_shared<py::function>(std::move(function))](
             const c10::FunctionSchema& schema, const trace::Stack& inputs) {
    return Invoke([&] { return CallWith(*shared, schema, inputs); });
  };
}

trace::TensorFunction AsTensorFunction(py::function function) {
  return [function = std::move(function)](const trace::TensorList& tensors) {
    return Invoke([&] { return function(*py::cast(tensors)); });
  };
}

}  // namespace torch_tpu::python
