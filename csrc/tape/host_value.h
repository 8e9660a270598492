#pragma once

#include <memory>
#include <span>

#include "base/hash.h"
#include "hlo/evaluate.h"

namespace torch_tpu::graph {

struct Kernel;
class HostValue;
using HostValueRef = std::shared_ptr<HostValue>;

// An integer array that the host knows too: one that it uploaded, or that follows from such by
// integer ops. Token ids and labels are of this kind, so a bad one can raise at the call. The host
// computes the array only if a check asks for it.
class HostValue {
 public:
  // Null if the array is not worth a copy on the host.
  static HostValueRef OfUpload(const Type& type, const void* host);
  // Of the kernel's result or verdict number `result`, or null if the host cannot know it.
  // `operands` are those of the kernel, with null for each unknown one.
  static HostValueRef OfResult(const std::shared_ptr<const Kernel>& kernel, size_t result,
                               std::span<const HostValueRef> operands);

  // Equal for values that are sure to be equal.
  const Hash& id() const { return id_; }
  const hlo::IntArray& Get();
  // An equal value for another device, whose tape has another lock.
  HostValueRef Snapshot();

 private:
  Hash id_;
  hlo::IntArray array_;

  // Until `array_` is asked for: an upload's bytes, or else how to compute it.
  Type type_;
  std::vector<char> bytes_;
  std::shared_ptr<const Kernel> kernel_;
  const hlo::Derivation* derivation_ = nullptr;
  std::vector<HostValueRef> arguments_;
  int depth_ = 0;
};

}  // namespace torch_tpu::graph
