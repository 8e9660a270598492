#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"
#include "lower/op.h"

namespace torch_tpu::device {

using Stack = torch::jit::Stack;
using Decomposition =
    std::function<std::vector<at::Tensor>(const c10::FunctionSchema&, const Stack& inputs)>;

// How the device implements an op: by a lowering, or by a decomposition into other ops.
struct Implementation {
  c10::FunctionSchema schema;
  // Absent for an op of our own.
  std::optional<c10::OperatorHandle> handle;
  const lower::Op* op = nullptr;
  Decomposition decomposition;
  // Gives the results' sizes, strides and dtypes, and PyTorch's own errors. May be null.
  const c10::KernelFunction* meta = nullptr;
  // What reports call the op, if not by the name in its schema.
  const char* label = nullptr;

  // A decomposition has the default traits.
  const lower::Traits& traits() const;
};

// One form in which an implementation can be called: as it is, in place, or with out=.
struct Overload {
  std::shared_ptr<const Implementation> implementation;
  c10::FunctionSchema schema;
  std::optional<c10::OperatorHandle> handle;
  Hash id;

  // Per argument.
  std::vector<lower::Binding> bindings;
  // The first results become new tensors, and the rest are written to these arguments.
  std::vector<size_t> written;
  // Per return value: the argument that it is, if it is not new.
  std::vector<std::optional<size_t>> returned;

  bool is_pointwise = false;
  // Whether an out= tensor may have another dtype than the result. Few ops but the pointwise agree.
  bool casts_out = false;
  // How far a written tensor may share its memory with one that is read.
  enum class Overlap : uint8_t { kAny, kWholeOrNone, kNone } overlap = Overlap::kAny;
  // Takes tensor indices, among which masks and CPU tensors need preparing.
  bool takes_indices = false;

  bool Writes(size_t argument) const;
};

// Gives every op of lower/ its kernels.
void RegisterLowerings();
void RegisterDecomposition(const std::string& name, Decomposition decomposition);

// A new op without a name: (Tensor[] inputs, Tensor(a!)[] mutated, Scalar[] numbers) -> Tensor[].
// Its decomposition returns its results, and then the mutated tensors.
Overload NewFunction(Decomposition decomposition);

// `name` is as in its table, such as "add.Tensor"; for an op of our own, without the schema.
const Overload& FindOverload(const std::string& name);

// For each registered ATen overload: whether it is decomposed.
std::map<std::string, bool> RegisteredOverloads();

}  // namespace torch_tpu::device
