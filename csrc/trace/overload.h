#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"
#include "lower/op.h"
#include "tape/blocks.h"

namespace torch_tpu::trace {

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
  // For a long kernel in which blocks repeat, such as a compiled graph or a fused optimizer.
  tape::BlockSize block_size = tape::BlockSize::kQuickCompile;

  // A decomposition has the default traits.
  const lower::Traits& traits() const;
};

// One form in which an implementation can be called: as it is, in place, or with out=.
struct Overload {
  std::shared_ptr<const Implementation> implementation;
  c10::FunctionSchema schema;
  std::optional<c10::OperatorHandle> handle;
  Hash id;

  // How each argument reaches the lowering.
  std::vector<lower::Binding> bindings;
  // The lowering's first results become new tensors, and the rest are written to these arguments.
  std::vector<size_t> written;
  // For each return value that is not a new tensor: the argument that it returns.
  std::vector<std::optional<size_t>> returned;

  bool is_pointwise = false;
  // Whether an out= tensor may have another dtype than the result.
  bool casts_out = false;
  // How far a written tensor may share its memory with one that is read.
  enum class Overlap : uint8_t { kAny, kWholeOrNone, kNone } overlap = Overlap::kAny;
  // Whether the op takes a list of index tensors, among which masks and CPU tensors need preparing.
  bool takes_indices = false;

  bool Writes(size_t argument) const;
};

// Returns a name such as "add.Tensor".
std::string NameOf(const c10::FunctionSchema& schema);

// `schema` is that of the implementation itself, or of its in-place or out= form.
Overload Describe(const std::shared_ptr<const Implementation>& implementation,
                  const c10::FunctionSchema& schema,
                  const std::optional<c10::OperatorHandle>& handle);

// Makes an op for a compiled graph: (Tensor[] inputs, Tensor(a!)[] mutated, Scalar[] scalars) ->
// Tensor[]. The decomposition returns the graph's results, and then the mutated tensors.
Overload NewFunction(Decomposition decomposition, tape::BlockSize block_size);

}  // namespace torch_tpu::trace
