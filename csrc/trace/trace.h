#pragma once

#include <unordered_map>

#include "lower/context.h"
#include "trace/overload.h"

namespace torch_tpu::trace {

// The device cannot lower this call, though PyTorch may have a result or an error for it.
class Refusal : public c10::Error {
  using Error::Error;
};

// Runs ops on placeholders: tensors whose storages hold values of a StableHLO function instead of
// data. While one exists, every op that its thread dispatches to the device comes here, which is
// how a decomposition written in Python ends up in a single function.
class Trace {
 public:
  // Returns the value of the next runtime scalar, given its dtype.
  using NextScalar = std::function<hlo::Value(DType)>;

  struct Result {
    hlo::Value value;
    Dims strides;
  };

  explicit Trace(c10::DeviceIndex device);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  static Trace* Current();

  hlo::Function& function() { return function_; }
  lower::Context& context() { return context_; }

  void SetRuntimeOffset(const at::Tensor& placeholder, hlo::Value offset);
  at::Tensor NewPlaceholder(const Result& result) const;
  hlo::Value Read(const at::Tensor& placeholder) const;
  void Write(const at::Tensor& placeholder, hlo::Value value) const;

  // Returns the call's new tensors. Without `next_scalar`, scalars become constants.
  std::vector<at::Tensor> Run(const Overload& overload, c10::ArrayRef<c10::IValue> arguments,
                              const NextScalar& next_scalar = nullptr);

 private:
  std::vector<Result> Compute(const Overload& overload, const Stack& inputs,
                              const NextScalar& next_scalar);
  std::vector<Result> Lower(const Overload& overload, const Stack& inputs,
                            const NextScalar& next_scalar);
  std::vector<Result> Decompose(const Overload& overload, const Stack& inputs);
  // A constant that would be subnormal in the dtype `precision` is rounded up to a normal number.
  lower::Argument ToArgument(const Overload& overload, size_t index, const c10::IValue& input,
                             const NextScalar& next_scalar, DType precision) const;
  void Store(const at::Tensor& target, const Result& result, bool is_out) const;
  hlo::Value OffsetOf(const at::Tensor& placeholder) const;

  c10::DeviceIndex device_;
  hlo::Function function_;
  lower::Context context_;
  std::unordered_map<const c10::TensorImpl*, hlo::Value> offsets_;
};

}  // namespace torch_tpu::trace
