#include "dispatch/rnn.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_pack_padded_sequence.h>
#include <ATen/ops/_pad_packed_sequence.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>

#include "device/library.h"
#include "device/tensor.h"
#include "dispatch/recurrence.h"
#include "dispatch/transforms.h"
#include "trace/call.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;

// The arguments of any of the ops, for padded or for packed sequences.
struct RnnCall {
  RnnCall(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    auto named = [&](const char* name) {
      std::optional<int> index = schema.argumentIndexWithName(name);
      return index ? arguments[*index] : c10::IValue();
    };
    kind = schema.name().substr(schema.name().find("::") + 2);
    input = arguments[0].toTensor();
    batch_sizes = named("batch_sizes").toOptional<Tensor>();
    states = trace::TensorsIn(named("hx"));
    weights = trace::TensorsIn(named("params"));
    has_biases = named("has_biases").toBool();
    layers = named("num_layers").toInt();
    dropout = named("train").toBool() ? named("dropout").toDouble() : 0;
    directions = named("bidirectional").toBool() ? 2 : 1;
    batch_first = named("batch_first").toOptional<bool>().value_or(false);
  }

  int64_t WeightsPerDirection() const {
    bool projects = states.front().size(2) != states.back().size(2);
    return (has_biases ? 4 : 2) + (projects ? 1 : 0);
  }

  std::string kind;
  Tensor input;
  std::optional<Tensor> batch_sizes;
  // Each is [layer x direction, batch, width].
  std::vector<Tensor> states;
  std::vector<Tensor> weights;
  bool has_biases;
  int64_t layers;
  double dropout;
  int64_t directions;
  bool batch_first;
};

// Any other call goes to PyTorch's own kernel, which also raises the errors for bad arguments.
bool CanLoop(const RnnCall& call) {
  auto are_like_input = [&](at::TensorList tensors) {
    return AreOrdinary(tensors) && std::ranges::all_of(tensors, [&](const Tensor& tensor) {
             return tensor.device() == call.input.device() &&
                    tensor.dtype() == call.input.dtype() && tensor.numel() > 0;
           });
  };
  if (!are_like_input(call.input) || !are_like_input(call.states) || !are_like_input(call.weights))
    return false;
  int64_t count = call.layers * call.directions;
  auto is_state = [&](const Tensor& state) { return state.dim() == 3 && state.size(0) == count; };
  return call.input.is_floating_point() && call.input.dim() == (call.batch_sizes ? 2 : 3) &&
         call.states.size() == (call.kind == "lstm" ? 2 : 1) &&
         std::ranges::all_of(call.states, is_state) &&
         std::ssize(call.weights) == count * call.WeightsPerDirection() &&
         call.weights[0].size(-1) == call.input.size(-1);
}

// Takes `x` as [time, batch, feature]. Returns the last layer's output, and then the final states.
std::vector<Tensor> RunLayers(const RnnCall& call, Tensor x, const Tensor& lengths) {
  int64_t weight_count = call.WeightsPerDirection();
  std::vector<std::vector<Tensor>> final_states(call.states.size());
  for (int64_t layer = 0; layer < call.layers; ++layer) {
    if (layer > 0 && call.dropout != 0) x = at::dropout(x, call.dropout, /*train=*/true);
    std::vector<Tensor> outputs;
    for (int64_t direction = 0; direction < call.directions; ++direction) {
      int64_t index = layer * call.directions + direction;
      Recurrence recurrence{call.kind, /*reverse=*/direction == 1, x};
      for (const Tensor& state : call.states) recurrence.state.push_back(state[index]);
      recurrence.weights =
          at::TensorList(call.weights).slice(index * weight_count, weight_count).vec();
      recurrence.lengths = lengths;
      std::vector<Tensor> results = Run(recurrence);
      outputs.push_back(results[0]);
      for (size_t i = 0; i < final_states.size(); ++i) final_states[i].push_back(results[1 + i]);
    }
    x = outputs.size() == 1 ? outputs[0] : at::cat(outputs, 2);
  }
  std::vector<Tensor> results = {x};
  for (const std::vector<Tensor>& parts : final_states) results.push_back(at::stack(parts));
  return results;
}

std::vector<Tensor> RunPadded(const RnnCall& call) {
  auto swapped = [&](const Tensor& x) { return call.batch_first ? x.transpose(0, 1) : x; };
  std::vector<Tensor> results = RunLayers(call, swapped(call.input), /*lengths=*/{});
  results[0] = swapped(results[0]);
  return results;
}

// The lengths go to the device as data, so that they stay out of the program.
std::vector<Tensor> RunPacked(const RnnCall& call, const Tensor& batch_sizes) {
  auto [padded, lengths] = at::_pad_packed_sequence(call.input, batch_sizes, /*batch_first=*/false,
                                                    /*padding_value=*/0, /*total_length=*/0);
  std::vector<Tensor> results = RunLayers(call, padded, lengths.to(padded.device()));
  results[0] = std::get<0>(at::_pack_padded_sequence(results[0], lengths, /*batch_first=*/false));
  return results;
}

void RnnKernel(const c10::OperatorHandle& op, trace::Stack* stack) {
  size_t count = op.schema().arguments().size();
  RnnCall call(op.schema(), torch::jit::last(*stack, count));
  if (!CanLoop(call))
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  std::vector<Tensor> results =
      call.batch_sizes ? RunPacked(call, *call.batch_sizes) : RunPadded(call);
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

// Returns a fused cell's results from ordinary ops. The last one is only for its own backward op.
std::vector<Tensor> UnfusedCell(bool is_lstm, c10::ArrayRef<c10::IValue> arguments) {
  auto gates = [&](size_t index) {
    Tensor bias = arguments[index + 3].toOptional<Tensor>().value_or(Tensor());
    const Tensor& product = arguments[index].toTensor();
    return (bias.defined() ? product.add(bias) : product).chunk(is_lstm ? 4 : 3, 1);
  };
  std::vector<Tensor> of_input = gates(0);
  std::vector<Tensor> of_state = gates(1);
  auto gate = [&](size_t i) { return of_input[i].add(of_state[i]); };
  const Tensor& state = arguments[2].toTensor();
  if (is_lstm) {
    Tensor cell = gate(1).sigmoid().mul(state).add(gate(0).sigmoid().mul(gate(2).tanh()));
    return {gate(3).sigmoid().mul(cell.tanh()), cell, state.new_empty({0})};
  }
  Tensor candidate = of_input[2].add(gate(0).sigmoid().mul(of_state[2])).tanh();
  return {state.sub(candidate).mul(gate(1).sigmoid()).add(candidate), state.new_empty({0})};
}

// The fused cells have no forward derivative, and their backward ops have no rule for vmap.
void CellKernel(const c10::OperatorHandle& op, trace::Stack* stack) {
  size_t count = op.schema().arguments().size();
  c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
  if (!AreTransformed(trace::TensorsIn(arguments)))
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  std::vector<Tensor> results = UnfusedCell(op.schema().returns().size() == 3, arguments);
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace

void RegisterRecurrentLayers() {
  auto& autograd = device::NewLibrary("aten", c10::DispatchKey::AutogradPrivateUse1);
  for (const char* cell : {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"})
    autograd.impl(cell, torch::CppFunction::makeFromBoxedFunction<CellKernel>());
  // Inference mode skips the first of these keys.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    auto& aten = device::NewLibrary("aten", key);
    for (std::string kind : {"lstm", "gru", "rnn_tanh", "rnn_relu"}) {
      for (const char* form : {".input", ".data"})
        aten.impl((kind + form).c_str(), torch::CppFunction::makeFromBoxedFunction<RnnKernel>());
    }
  }
}

}  // namespace torch_tpu::dispatch
