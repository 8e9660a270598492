#include "dispatch/sharding.h"

#include <ATen/ops/empty_like_native.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "device/library.h"
#include "device/state.h"
#include "device/tensor.h"
#include "dispatch/record.h"
#include "dispatch/transfer.h"
#include "hlo/shape.h"
#include "trace/trace.h"

namespace torch_tpu::dispatch {
namespace {

using device::DeviceState;
using device::StateOf;
using tape::StorageSharding;

// Returns the dimensions of the view along which its elements pass from chip to chip.
Sharding SeenThrough(const at::Tensor& view, const Type& stored, const Sharding& sharding) {
  auto width = static_cast<int64_t>(c10::elementSize(stored.dtype));
  Dims stored_strides = hlo::StridesOf(stored.shape);
  Sharding earlier;
  Sharding seen;
  for (int i = 0; i < mesh().sub_axis_count(); ++i) {
    if (!sharding.Uses(i)) continue;
    int64_t split = sharding.DimOf(i);
    earlier.Set(i, split);
    // The sub-axis goes on to its next chip after this many bytes.
    int64_t part = stored.shape[split] * stored_strides[split] * width / earlier.PartsOf(split);
    for (int64_t dim = 0; dim < view.dim(); ++dim) {
      int64_t step = view.stride(dim) * view.element_size();
      if (step <= part && part < step * view.size(dim)) seen.Set(i, dim);
    }
  }
  return seen;
}

// An optimizer's state is split as its parameter is, also where the user has chosen how.
at::Tensor EmptyLike(const at::Tensor& self, std::optional<DType> dtype,
                     std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                     std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  at::Tensor like = at::native::empty_like(self, dtype, layout, device, pin_memory, format);
  bool are_on_mesh = IsOnMesh() && device::IsTpu(self) && device::IsTpu(like);
  if (!are_on_mesh || trace::Trace::Current()) return like;
  DeviceState::Access state = DeviceState::Lock(self.device().index());
  const std::shared_ptr<StorageSharding>& sharding = StateOf(self).sharding;
  if (sharding && sharding->is_chosen && like.sizes() == sharding->shape) {
    StateOf(like).sharding = sharding;
  }
  return like;
}

class GradientHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit GradientHook(const torch::autograd::AccumulateGrad& node) : node_(node) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& inputs) override {
    const at::Tensor& parameter = node_.variable;
    if (!IsPlain(parameter) || !IsPlain(inputs[0])) return inputs;
    std::optional<Dims> dims = Settle(inputs[0], parameter);
    return dims && !c10::GradMode::is_enabled()
               ? torch::autograd::variable_list{Shard(inputs[0], *dims)}
               : inputs;
  }

 private:
  static bool IsPlain(const at::Tensor& tensor) {
    return tensor.defined() && device::IsTpu(tensor) && tensor.has_storage() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  }

  // Once the gradient has left the tape, as a compiled graph's has, a program may be counting on
  // its sharding. If the user has chosen the parameter's, this then returns the one to copy it to.
  static std::optional<Dims> Settle(const at::Tensor& gradient, const at::Tensor& parameter) {
    DeviceState::Access state = DeviceState::Lock(parameter.device().index());
    const std::shared_ptr<StorageSharding>& wanted = StateOf(parameter).sharding;
    const std::shared_ptr<StorageSharding>& own = StateOf(gradient).sharding;
    const tape::DataRef& data = StateOf(gradient).data;
    if (!data || !own || !wanted || !wanted->settled) return std::nullopt;
    if (data->As<tape::Data::Recorded>() && !own->settled && wanted->shape == own->shape) {
      own->settled = wanted->settled;
      return std::nullopt;
    }
    if (!wanted->is_chosen || gradient.sizes() != wanted->shape) return std::nullopt;
    Dims dims;
    for (int i = 0; i < mesh().sub_axis_count(); ++i) dims.push_back(wanted->settled->DimOf(i));
    return dims;
  }

  // The node owns its hooks.
  const torch::autograd::AccumulateGrad& node_;
};

}  // namespace

Sharding ShardingOf(const at::Tensor& tensor) {
  TORCH_CHECK(!trace::Trace::Current(), "it asks for a tensor's sharding");
  if (!IsOnMesh()) return {};
  Retype(tensor);
  DeviceState::Access state = DeviceState::Lock(tensor.device().index());
  tape::DataRef data = StateOf(tensor).data;
  if (!data) return {};
  state->Require(data, tape::Progress::kLaunched, tape::CutReason::kRead);
  return SeenThrough(tensor, data->type(), data->sharding());
}

at::Tensor Shard(const at::Tensor& tensor, const Dims& dims) {
  at::Tensor copy = Record("shard", {tensor, dims})[0];
  if (!IsOnMesh() || trace::Trace::Current()) return copy;
  DeviceState::Access state = DeviceState::Lock(copy.device().index());
  device::Storage& storage = StateOf(copy);
  storage.SetShape(copy.sizes().vec());
  storage.sharding->settled = Sharding::Of(dims);
  storage.sharding->is_chosen = true;
  return copy;
}

bool IsTrainedOn(const at::Tensor& operand) {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  // An autograd.Function, such as a compiled graph, turns off both kinds of gradient for its
  // forward pass. torch.no_grad turns off only the usual kind.
  bool is_in_function = !state.get_fw_grad_mode() && !state.get_inference_mode();
  return (state.get_grad_mode() || is_in_function) && operand.requires_grad();
}

void SplitGradientsLikeParameters() {
  auto is_ours = [](const auto& hook) { return dynamic_cast<GradientHook*>(hook.get()); };
  for (torch::autograd::Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (accumulator && std::ranges::none_of(node->pre_hooks(), is_ours)) {
      node->add_pre_hook(std::make_unique<GradientHook>(*accumulator));
    }
  }
}

void RegisterShardingOps() { device::NewLibrary().impl("empty_like", EmptyLike); }

}  // namespace torch_tpu::dispatch
