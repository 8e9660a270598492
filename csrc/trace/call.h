#pragma once

#include <c10/util/SmallVector.h>

#include "trace/overload.h"

namespace torch_tpu::trace {

// Calls `visit` on an argument, or on each element if it is a list.
template <typename Visit>
void ForEachLeaf(const c10::IValue& argument, const Visit& visit) {
  if (!argument.isList()) return visit(argument);
  for (const c10::IValue& element : argument.toListRef()) visit(element);
}

// Returns the defined tensors among the arguments.
std::vector<at::Tensor> TensorsIn(c10::ArrayRef<c10::IValue> arguments);
// Returns a copy of the arguments in which each defined tensor has been replaced.
Stack MapTensors(c10::ArrayRef<c10::IValue> arguments,
                 const std::function<at::Tensor(const at::Tensor&)>& replace);

// Whether a leaf of argument number `index` reaches the program as a parameter, not a constant.
bool IsRuntimeScalar(const Overload& overload, size_t index, const c10::IValue& leaf);
// Returns a Python number, or the element of a 0-dim CPU tensor.
c10::Scalar ScalarIn(const c10::IValue& leaf);

// Returns the calling thread's own precision, or else the one that PyTorch has for the process.
lower::Precision MatmulPrecision();
void SetThreadPrecision(std::optional<lower::Precision> precision);

// The arguments of one call, sorted by how they reach the device.
struct Call {
  struct Operand {
    const at::Tensor* tensor;
    bool written;
    // The index of an earlier written operand on the same storage, or -1.
    int alias = -1;
  };

  Call(const Overload& overload, c10::ArrayRef<c10::IValue> arguments);

  const Overload& overload;
  c10::ArrayRef<c10::IValue> arguments;
  c10::DeviceIndex device = -1;
  c10::SmallVector<Operand, 6> operands;
  c10::SmallVector<c10::Scalar, 2> scalars;
  std::optional<at::Generator> generator;
  // For an op whose shape depends on values: the size, once it has been read from the device.
  std::optional<int64_t> size;
  // The argument that is an index on the CPU, and has to be uploaded first.
  std::optional<size_t> host_index;
  // Whether a list of written tensors has two on one storage.
  bool repeats_storage_in_list = false;
  // A hash of all that can change the lowering, apart from the offsets and the stored types.
  Hash key;

 private:
  void AddTensor(const at::Tensor& tensor, bool written);
  void FindRepeats(const c10::IValue& list);
  void AddHostValue(size_t index, const c10::IValue& leaf);
};

}  // namespace torch_tpu::trace
