#include "dispatch/transforms.h"

#include "device/library.h"
#include "dispatch/fallback.h"
#include "trace/call.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

// Our backward op finds the maxima in the input again, and ignores the indices. PyTorch's forward
// derivative of that op passes the input's tangent as the input, so it needs the indices.
template <int64_t kPooledDims>
void MaxPoolBackwardKernel(const c10::OperatorHandle& op, trace::Stack* stack) {
  size_t count = op.schema().arguments().size();
  std::vector<Tensor> tensors = trace::TensorsIn(torch::jit::last(*stack, count));
  if (std::ranges::none_of(tensors, HasTangent))
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  const Tensor &grad = tensors[0], &input = tensors[1], &indices = tensors[2];
  auto flat = [](const Tensor& x) { return x.flatten(-kPooledDims); };
  Tensor sums =
      flat(grad.new_zeros_symint(input.sym_sizes())).scatter_add(-1, flat(indices), flat(grad));
  torch::jit::drop(*stack, count);
  stack->emplace_back(sums.view_symint(input.sym_sizes()));
}

Tensor GluTangent(const Tensor& result, const Tensor& x, const Tensor& tangent, int64_t dim) {
  Tensor gate = x.chunk(2, dim)[1];
  std::vector<Tensor> halves = tangent.chunk(2, dim);
  return halves[0].mul(gate.sigmoid()).addcmul(result.mul(halves[1]), gate.neg().sigmoid());
}

}  // namespace

void RegisterForwardDerivatives() {
  auto& autograd = device::NewLibrary("aten", c10::DispatchKey::AutogradPrivateUse1);
  autograd.impl("max_pool2d_with_indices_backward",
                torch::CppFunction::makeFromBoxedFunction<MaxPoolBackwardKernel<2>>());
  autograd.impl("max_pool3d_with_indices_backward",
                torch::CppFunction::makeFromBoxedFunction<MaxPoolBackwardKernel<3>>());
  auto& aten = device::NewLibrary();
  aten.impl("glu_jvp", GluTangent);
  BorrowKernels(aten, "glu_backward_jvp", c10::DispatchKey::CPU);
}

}  // namespace torch_tpu::dispatch
