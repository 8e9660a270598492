// Recurrent cells, and one direction of a recurrent layer as a loop over time. A product that does
// not depend on the step before is computed outside the loop, for all steps at once.

#include <map>

#include "hlo/recurrence.h"
#include "lower/cells.h"

namespace torch_tpu::lower {
namespace {

// The gradients of a step's two products, and of the state apart from its way through the product.
struct CellGradients {
  Value of_input;
  Value of_hidden;
  Values of_state;
};

// A state is the hidden state, followed in an LSTM by the cell state. The outputs of `forward` are
// what `backward` gets as `saved`.
struct Cell {
  Stepped (*forward)(const Value& from_input, const Value& from_hidden, const Values& state);
  CellGradients (*backward)(const Values& state_grads, const Values& saved);
};

Stepped LstmStep(const Value& from_input, const Value& from_hidden, const Values& state) {
  Values next = Lstm(from_input, from_hidden, state.at(1), {}, {});
  return {{next[0], next[1]}, {state[1], next[1], next[2]}};
}

CellGradients LstmStepBackward(const Values& state_grads, const Values& saved) {
  Values grads = LstmBackward(state_grads[0], state_grads[1], saved[0], saved[1], saved[2], false);
  return {grads[0], grads[0], {{}, grads[1]}};
}

Stepped GruStep(const Value& from_input, const Value& from_hidden, const Values& state) {
  Values next = Gru(from_input, from_hidden, state[0], {}, {});
  return {{next[0]}, {next[1]}};
}

CellGradients GruStepBackward(const Values& state_grads, const Values& saved) {
  Values grads = GruBackward(state_grads[0], saved[0], false);
  return {grads[0], grads[1], {grads[2]}};
}

Stepped TanhStep(const Value& from_input, const Value& from_hidden, const Values& /*state*/) {
  Value next = Tanh(from_input + from_hidden);
  return {{next}, {next}};
}

CellGradients TanhStepBackward(const Values& state_grads, const Values& saved) {
  Value grad = state_grads[0] * (1 - Square(saved[0]));
  return {grad, grad, {Value{}}};
}

Stepped ReluStep(const Value& from_input, const Value& from_hidden, const Values& /*state*/) {
  Value next = Maximum(from_input + from_hidden, 0);
  return {{next}, {next}};
}

CellGradients ReluStepBackward(const Values& state_grads, const Values& saved) {
  Value grad = Select(saved[0] <= 0, 0, state_grads[0]);
  return {grad, grad, {Value{}}};
}

const std::map<std::string_view, Cell> kCells = {
    {"lstm", {LstmStep, LstmStepBackward}},
    {"gru", {GruStep, GruStepBackward}},
    {"rnn_tanh", {TanhStep, TanhStepBackward}},
    {"rnn_relu", {ReluStep, ReluStepBackward}},
};

// The biases and the projection may be undefined.
struct LayerWeights {
  // PyTorch lists the members in this order, and leaves out those that a layer lacks.
  explicit LayerWeights(const Values& list)
      : input(list.at(0)),
        hidden(list.at(1)),
        input_bias(list.size() >= 4 ? list[2] : Value{}),
        hidden_bias(list.size() >= 4 ? list[3] : Value{}),
        projection(list.size() % 2 == 1 ? list.back() : Value{}) {}

  Value input, hidden, input_bias, hidden_bias, projection;
};

// Returns x * weight^T + bias, in float32 for 16-bit weights.
Value Affine(const Value& x, const Value& weight, const Value& bias = {}) {
  Value product = Contract(Convert(x, weight.dtype()), {{}, {x.rank() - 1}}, weight, {{}, {1}});
  return bias.defined() ? product + Widen(bias) : product;
}

Value AffineInputGradient(const Value& grad, const Value& weight) {
  return Contract(Convert(grad, weight.dtype()), {{}, {grad.rank() - 1}}, weight, {{}, {0}});
}

// Sums over time and batch.
Value AffineWeightGradient(const Value& grad, const Value& x) {
  return Contract(grad, {{}, {0, 1}}, x, {{}, {0, 1}});
}

Values Widened(Values values) {
  for (Value& value : values) value = Widen(value);
  return values;
}

Values Chained(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Returns `running` for the sequences that reach `position`, and `ended` for the shorter ones.
Value ByLength(const Optional& lengths, const Value& position, const Value& running,
               const Operand& ended) {
  if (!lengths) return running;
  return Select(Unsqueeze(position < Convert(*lengths, DType::Int), 1), running, ended);
}

// Takes `x` as [time, batch, feature]. Returns the hidden state after every step, then the final
// state, and then what the backward pass needs if `saves`. The loop carries its state in float32,
// so that 16-bit roundings do not add up.
Values RecurrentLayer(const Value& x, const Values& initial, const Values& weight_list,
                      const Optional& lengths, const std::string& kind, bool reverse, bool saves) {
  LayerWeights weights(weight_list);
  auto step = [&](const Value& position, const Values& state, const Values& from_input) {
    Value from_hidden = Affine(state[0], weights.hidden, weights.hidden_bias);
    auto [next, saved] = kCells.at(kind).forward(Widen(from_input[0]), from_hidden, state);
    if (weights.projection.defined()) {
      saved.push_back(next[0]);
      next[0] = Affine(next[0], weights.projection);
    }
    for (size_t i = 0; i < next.size(); ++i)
      next[i] = ByLength(lengths, position, next[i], state[i]);
    Values outputs = saves ? Chained({next[0], state[0]}, saved) : Values{next[0]};
    return Stepped{next, Narrowed(outputs, x.dtype())};
  };
  Value from_input = Convert(Affine(x, weights.input, weights.input_bias), x.dtype());
  auto [last, outputs] = Recur(Widened(initial), {from_input}, reverse, step);
  last = Narrowed(last, x.dtype());
  outputs.insert(outputs.begin() + 1, last.begin(), last.end());
  return outputs;
}

// `saved` has the hidden state before each step, then what the cell saved, and last the input of a
// projection. Returns the gradients of `x`, of the initial state and of the weights.
Values RecurrentLayerBackward(const Value& output_grad, const Values& last_grads, const Value& x,
                              const Values& weight_list, const Values& saved,
                              const Optional& lengths, const std::string& kind, bool reverse) {
  LayerWeights weights(weight_list);
  bool projects = weights.projection.defined();
  // In most cells, both products have the same gradient, which is then stored once.
  size_t hidden_index = 0;
  auto step = [&](const Value& position, Values grads, const Values& elements) {
    grads[0] = grads[0] + Widen(elements[0]);
    Values cell_grads = grads;
    if (projects) cell_grads[0] = AffineInputGradient(grads[0], weights.projection);
    auto [of_input, of_hidden, earlier] =
        kCells.at(kind).backward(cell_grads, Widened({elements.begin() + 1, elements.end()}));
    Value through_product = AffineInputGradient(of_hidden, weights.hidden);
    earlier[0] = earlier[0].defined() ? earlier[0] + through_product : through_product;
    for (size_t i = 0; i < earlier.size(); ++i)
      earlier[i] = ByLength(lengths, position, earlier[i], grads[i]);

    Values outputs = {of_input};
    if (of_hidden.id != of_input.id) outputs.push_back(of_hidden);
    hidden_index = outputs.size() - 1;
    if (projects) outputs.push_back(grads[0]);
    for (Value& output : outputs) output = ByLength(lengths, position, output, 0);
    return Stepped{earlier, Narrowed(outputs, x.dtype())};
  };
  Values sequences = Chained({output_grad}, {saved.begin() + 1, saved.end() - projects});
  auto [initial_grads, stacked] = Recur(Widened(last_grads), sequences, !reverse, step);

  const Value &of_input = stacked[0], &of_hidden = stacked[hidden_index];
  Values grads = Chained({AffineInputGradient(of_input, weights.input)}, initial_grads);
  grads.push_back(AffineWeightGradient(of_input, x));
  grads.push_back(AffineWeightGradient(of_hidden, saved[0]));
  if (weights.input_bias.defined()) {
    grads.push_back(Sum(Widen(of_input), {0, 1}));
    grads.push_back(Sum(Widen(of_hidden), {0, 1}));
  }
  if (projects) grads.push_back(AffineWeightGradient(stacked.back(), saved.back()));
  return Narrowed(grads, x.dtype());
}

const Table kOps = {
    {"_thnn_fused_lstm_cell", kFloats, Lstm},
    {"_thnn_fused_lstm_cell_backward_impl", kFloats, LstmBackward},
    {"_thnn_fused_gru_cell", kFloats, Gru},
    {"_thnn_fused_gru_cell_backward", kFloats, GruBackward},
    {"recurrent_layer(Tensor x, Tensor[] initial, Tensor[] weights, Tensor? lengths, str kind, "
     "bool reverse, bool saves) -> Tensor[]",
     kFloats, RecurrentLayer},
    {"recurrent_layer_backward(Tensor output_grad, Tensor[] last_grads, Tensor x, "
     "Tensor[] weights, Tensor[] saved, Tensor? lengths, str kind, bool reverse) -> Tensor[]",
     kFloats, RecurrentLayerBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
