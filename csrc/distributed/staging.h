#pragma once

#include <ATen/ops/empty.h>

#include "distributed/transport.h"

namespace torch_tpu::distributed {

// The tensors that one call works on. A call that may run later, on another thread, gets copies on
// the host. Its inputs are then read at the call and its results written at the wait, so the tape
// is cut in the same places whenever the call runs.
class Staging {
 public:
  Staging(bool is_async, bool is_deferred) : is_async_(is_async), is_deferred_(is_deferred) {}

  bool is_async() const { return is_async_; }

  at::Tensor In(const at::Tensor& tensor) const {
    return Stages(tensor) ? tensor.detach().cpu() : tensor;
  }
  // The call has to write all of the result.
  at::Tensor Out(const at::Tensor& tensor) {
    return Stages(tensor) ? Keep(tensor, at::empty(tensor.sizes(), tensor.scalar_type())) : tensor;
  }
  at::Tensor InOut(const at::Tensor& tensor) {
    return Stages(tensor) ? Keep(tensor, In(tensor)) : tensor;
  }

  // Applies one of the three methods above to each tensor.
  template <typename Method>
  std::vector<at::Tensor> Each(Method method, std::vector<at::Tensor> tensors) {
    for (at::Tensor& tensor : tensors) tensor = (this->*method)(tensor);
    return tensors;
  }

  // As on other devices, autograd does not see these writes.
  void Deliver() const {
    for (const auto& [tensor, copy] : results_) tensor.variable_data().copy_(copy);
  }

 private:
  bool Stages(const at::Tensor& tensor) const { return is_deferred_ && !tensor.is_cpu(); }
  at::Tensor Keep(const at::Tensor& tensor, at::Tensor copy) {
    return results_.emplace_back(tensor, std::move(copy)).second;
  }

  bool is_async_;
  bool is_deferred_;
  std::vector<std::pair<at::Tensor, at::Tensor>> results_;
};

}  // namespace torch_tpu::distributed
