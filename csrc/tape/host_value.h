#pragma once

#include <memory>
#include <span>

#include "base/hash.h"
#include "hlo/evaluate.h"

namespace torch_tpu::tape {

struct Kernel;
class HostValue;
using HostValueRef = std::shared_ptr<HostValue>;

// An integer array that the host knows too: an upload, or the result of integer ops on uploads.
// Token ids and labels are of this kind, so a bad one can raise at the call. The host
// computes the array only if a check asks for it.
class HostValue {
 public:
  // Returns null if the array is not worth a copy on the host.
  static HostValueRef OfUpload(const Type& type, const void* host);
  // Returns the value of one of the kernel's results or verdicts, or null if the host cannot know
  // it. `operands` has null for each of the kernel's operands that the host does not know.
  static HostValueRef OfResult(const std::shared_ptr<const Kernel>& kernel, size_t result,
                               std::span<const HostValueRef> operands);

  // Two values with the same id are equal.
  const Hash& id() const { return id_; }
  const hlo::IntArray& Get();
  // Returns an equal value that shares nothing with this one, for a device with another lock.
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

}  // namespace torch_tpu::tape
