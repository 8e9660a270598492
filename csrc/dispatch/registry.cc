#include "dispatch/registry.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/headeronly/version.h>

#include "device/library.h"
#include "dispatch/entry.h"
#include "dispatch/op_names.h"
#include "trace/meta.h"

namespace torch_tpu::dispatch {
namespace {

using c10::Argument;
using c10::FunctionSchema;
using trace::Implementation;
using trace::Overload;

std::map<std::string, Overload>& Overloads() {
  static auto& overloads = *new std::map<std::string, Overload>;
  return overloads;
}

std::vector<c10::OperatorHandle> OverloadsNamed(const std::string& name) {
  static const auto by_name = [] {
    std::multimap<std::string, c10::OperatorName> all;
    for (const auto& op : c10::Dispatcher::singleton().getAllOpNames()) all.emplace(op.name, op);
    return all;
  }();
  std::vector<c10::OperatorHandle> handles;
  for (auto [it, end] = by_name.equal_range(name); it != end; ++it) {
    if (auto handle = c10::Dispatcher::singleton().findSchema(it->second)) {
      handles.push_back(*handle);
    }
  }
  return handles;
}

// Whether `form` takes the arguments of `functional`, and beyond them only outputs.
bool TakesSameInputs(const FunctionSchema& form, const FunctionSchema& functional) {
  std::vector<Argument> inputs = form.arguments();
  std::erase_if(inputs, std::mem_fn(&Argument::is_out));
  return std::ranges::equal(inputs, functional.arguments(), [](const auto& a, const auto& b) {
    return a.name() == b.name() && *a.real_type() == *b.real_type();
  });
}

void AddOverload(const std::shared_ptr<const Implementation>& implementation,
                 const FunctionSchema& schema, std::optional<c10::OperatorHandle> handle) {
  std::string name = trace::NameOf(schema);
  auto [entry, is_new] = Overloads().emplace(name, trace::Describe(implementation, schema, handle));
  TORCH_CHECK(is_new, name, " is implemented twice");
  if (!handle) return;
  static auto& aten = device::NewLibrary();
  aten.impl(name.c_str(), EntryFor(entry->second));
}

// PyTorch differentiates a composite op through its parts, so a kernel of ours would break that.
bool IsComposite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

void AddAtenOp(const std::string& name, const lower::Op* op, trace::Decomposition decomposition) {
  size_t dot = name.find('.');
  std::string base = "aten::" + name.substr(0, dot);
  std::string overload_name = dot == std::string::npos ? "" : name.substr(dot + 1);
  auto found = c10::Dispatcher::singleton().findSchema({base, overload_name});
  // The tables are written for one release. In others, an op may be gone or be made of other ops.
  constexpr bool kIsUsualRelease = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 13;
  if (!found || IsComposite(*found)) {
    TORCH_CHECK(!kIsUsualRelease, name,
                found ? " is made of other ops, and needs no implementation" : " is no op");
    return;
  }
  const c10::OperatorHandle& handle = *found;
  const FunctionSchema& schema = handle.schema();
  auto implementation = std::make_shared<const Implementation>(
      schema, handle, op, std::move(decomposition), trace::FindMeta(handle.operator_name()));

  AddOverload(implementation, schema, handle);
  // The in-place form of __lshift__ is __ilshift__.
  std::string in_place = name.starts_with("__") ? "aten::__i" + base.substr(8) : base + "_";
  for (const std::string& related : {base, in_place}) {
    for (const c10::OperatorHandle& form : OverloadsNamed(related)) {
      bool has_kernel = form.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
      if (form != handle && form.schema().is_mutable() && has_kernel && !IsComposite(form) &&
          TakesSameInputs(form.schema(), schema)) {
        AddOverload(implementation, form.schema(), form);
      }
    }
  }
}

}  // namespace

void RegisterLowerings() {
  for (const lower::Op& op : lower::AllOps()) {
    if (op.names.find('(') != std::string::npos) {
      FunctionSchema schema = torch::jit::parseSchema("tpu::" + op.names);
      AddOverload(std::make_shared<const Implementation>(schema, std::nullopt, &op), schema, {});
      continue;
    }
    for (const std::string& name : SplitNames(op.names)) AddAtenOp(name, &op, nullptr);
  }
}

void RegisterDecomposition(const std::string& name, trace::Decomposition decomposition) {
  AddAtenOp(name, nullptr, std::move(decomposition));
}

const Overload& FindOverload(const std::string& name) { return Overloads().at(name); }

std::map<std::string, bool> RegisteredOverloads() {
  std::map<std::string, bool> decomposed;
  for (const auto& [name, overload] : Overloads()) {
    if (overload.handle) decomposed[name] = !overload.implementation->op;
  }
  return decomposed;
}

}  // namespace torch_tpu::dispatch
