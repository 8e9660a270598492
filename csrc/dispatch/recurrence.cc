#include "dispatch/recurrence.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/gru_ops.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/lstm_ops.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dispatch/record.h"
#include "dispatch/transforms.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Returns the tensors that can have gradients, in the order in which the backward op returns those.
variable_list OperandsOf(const Recurrence& recurrence) {
  variable_list operands = {recurrence.input};
  std::ranges::copy(recurrence.state, std::back_inserter(operands));
  std::ranges::copy(recurrence.weights, std::back_inserter(operands));
  return operands;
}

// The inverse of OperandsOf.
void SetOperands(Recurrence& recurrence, at::TensorList operands) {
  size_t states = recurrence.kind == "lstm" ? 2 : 1;
  recurrence.input = operands[0];
  recurrence.state = operands.slice(1, states).vec();
  recurrence.weights = operands.slice(1 + states).vec();
}

variable_list RecordForward(const Recurrence& recurrence, bool saves) {
  const auto& [kind, reverse, input, state, weights, lengths] = recurrence;
  return Record("recurrent_layer", {input, state, weights, lengths, kind, reverse, saves});
}

// Returns the state after one step of PyTorch's own layer.
variable_list NextState(const Recurrence& recurrence, int64_t position, variable_list state) {
  const auto& [kind, reverse, input, initial, weights, lengths] = recurrence;
  auto step = [&](auto layer, const auto& hidden) {
    return layer(input.narrow(0, position, 1), hidden, weights, /*has_biases=*/weights.size() >= 4,
                 /*num_layers=*/1, /*dropout=*/0, /*train=*/true, /*bidirectional=*/false,
                 /*batch_first=*/false);
  };
  for (Tensor& part : state) part = part.unsqueeze(0);
  if (kind == "lstm") {
    auto [output, hidden, cell] =
        step(static_cast<at::_ops::lstm_input::schema*>(at::native::lstm), state);
    return {hidden[0], cell[0]};
  }
  at::_ops::gru_input::schema* layer = at::native::gru;
  if (kind == "rnn_tanh") layer = at::native::rnn_tanh;
  if (kind == "rnn_relu") layer = at::native::rnn_relu;
  return {std::get<1>(step(layer, state[0]))[0]};
}

// Computes what Run does, from ops that autograd can differentiate any number of times.
variable_list Unrolled(const Recurrence& recurrence) {
  int64_t count = recurrence.input.size(0);
  variable_list state = recurrence.state;
  variable_list outputs(count);
  for (int64_t i = 0; i < count; ++i) {
    int64_t position = recurrence.reverse ? count - 1 - i : i;
    variable_list next = NextState(recurrence, position, state);
    for (size_t k = 0; recurrence.lengths.defined() && k < next.size(); ++k)
      next[k] = at::where(recurrence.lengths.gt(position).unsqueeze(1), next[k], state[k]);
    state = next;
    outputs[position] = state[0];
  }
  state.insert(state.begin(), at::stack(outputs));
  return state;
}

variable_list UnrolledGradients(Recurrence recurrence, const variable_list& result_grads) {
  bool create_graph = at::GradMode::is_enabled();
  at::AutoGradMode with_gradients(true);
  // The initial state may follow from the weights. Aliases keep that path out of their gradients.
  variable_list operands = OperandsOf(recurrence);
  for (Tensor& operand : operands)
    operand = operand.requires_grad() ? operand.alias() : operand.detach().requires_grad_();
  SetOperands(recurrence, operands);
  return torch::autograd::grad(Unrolled(recurrence), operands, result_grads,
                               /*retain_graph=*/create_graph, create_graph);
}

struct RecurrenceFunction : torch::autograd::Function<RecurrenceFunction> {
  static variable_list forward(AutogradContext* context, at::TensorList operands,
                               const Recurrence& recurrence) {
    variable_list results = RecordForward(recurrence, /*saves=*/true);
    auto kept = results.begin() + 1 + std::ssize(recurrence.state);
    variable_list saved = operands.vec();
    saved.insert(saved.end(), kept, results.end());
    saved.push_back(recurrence.lengths);
    context->save_for_backward(saved);
    context->saved_data["kind"] = recurrence.kind;
    context->saved_data["reverse"] = recurrence.reverse;
    context->saved_data["operands"] = std::ssize(operands);
    return {results.begin(), kept};
  }

  static variable_list backward(AutogradContext* context, const variable_list& result_grads) {
    variable_list saved = context->get_saved_variables();
    auto kept = saved.begin() + context->saved_data["operands"].toInt();
    Recurrence recurrence{.kind = context->saved_data["kind"].toStringRef(),
                          .reverse = context->saved_data["reverse"].toBool(),
                          .lengths = saved.back()};
    SetOperands(recurrence, variable_list(saved.begin(), kept));

    // The backward op has no derivative, and knows nothing of vmap or of a tensor subclass.
    bool is_plain = !at::GradMode::is_enabled() && AreOrdinary(result_grads);
    variable_list grads =
        is_plain ? Record("recurrent_layer_backward",
                          {result_grads[0], at::TensorList(result_grads).slice(1), recurrence.input,
                           recurrence.weights, variable_list(kept, saved.end() - 1),
                           recurrence.lengths, recurrence.kind, recurrence.reverse})
                 : UnrolledGradients(recurrence, result_grads);
    // Autograd expects a gradient for `recurrence` too.
    grads.emplace_back();
    return grads;
  }
};

}  // namespace

bool AreOrdinary(at::TensorList tensors) {
  return std::ranges::none_of(tensors, [](const Tensor& tensor) {
    return at::isTensorSubclassLike(tensor) || HasTangent(tensor);
  });
}

variable_list Run(const Recurrence& recurrence) {
  variable_list operands = OperandsOf(recurrence);
  bool needs_gradients = at::GradMode::is_enabled() &&
                         std::ranges::any_of(operands, std::mem_fn(&Tensor::requires_grad));
  return needs_gradients ? RecurrenceFunction::apply(at::TensorList(operands), recurrence)
                         : RecordForward(recurrence, /*saves=*/false);
}

}  // namespace torch_tpu::dispatch
