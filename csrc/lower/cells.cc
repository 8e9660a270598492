#include "lower/cells.h"

namespace torch_tpu::lower {
namespace {

// Adds the bias, and splits the sums into gates of the state's shape.
Values Gates(const Value& sums, const Optional& bias, const Value& state, int64_t count) {
  int64_t width = state.size(-1);
  TPU_REQUIRE(state.rank() == 2 && sums.shape() == WithSize(state.shape(), 1, count * width));
  Value all = bias ? Widen(sums) + Widen(*bias) : Widen(sums);
  Values gates;
  for (int64_t i = 0; i < count; ++i) gates.push_back(SliceDim(all, 1, i * width, (i + 1) * width));
  return gates;
}

Value SigmoidSlope(const Value& y) { return y * (1 - y); }

}  // namespace

Values Lstm(const Value& from_input, const Value& from_hidden, const Value& cell,
            const Optional& input_bias, const Optional& hidden_bias) {
  Values a = Gates(from_input, input_bias, cell, 4);
  Values b = Gates(from_hidden, hidden_bias, cell, 4);
  Value input = Logistic(a[0] + b[0]);
  Value forget = Logistic(a[1] + b[1]);
  Value candidate = Tanh(a[2] + b[2]);
  Value output = Logistic(a[3] + b[3]);
  Value next = forget * Widen(cell) + input * candidate;
  return Narrowed({output * Tanh(next), next, Concat({input, forget, candidate, output}, 1)},
                  from_input.dtype());
}

Values LstmBackward(const Optional& hidden_grad, const Optional& cell_grad, const Value& cell,
                    const Value& next, const Value& saved, bool has_bias) {
  Values gates = Gates(saved, {}, cell, 4);
  const Value &input = gates[0], &forget = gates[1], &candidate = gates[2], &output = gates[3];
  Value squashed = Tanh(Widen(next));
  Value of_hidden = Widen(hidden_grad.value_or(ZeroOf(next)));
  Value of_next =
      Widen(cell_grad.value_or(ZeroOf(next))) + of_hidden * output * (1 - Square(squashed));
  Value of_gates = Concat(
      {of_next * candidate * SigmoidSlope(input), of_next * Widen(cell) * SigmoidSlope(forget),
       of_next * input * (1 - Square(candidate)), of_hidden * squashed * SigmoidSlope(output)},
      1);
  return Narrowed({of_gates, of_next * forget, has_bias ? Sum(of_gates, {0}) : Value{}},
                  saved.dtype());
}

Values Gru(const Value& from_input, const Value& from_hidden, const Value& hidden,
           const Optional& input_bias, const Optional& hidden_bias) {
  Values a = Gates(from_input, input_bias, hidden, 3);
  Values b = Gates(from_hidden, hidden_bias, hidden, 3);
  Value reset = Logistic(a[0] + b[0]);
  Value keep = Logistic(a[1] + b[1]);
  Value candidate = Tanh(a[2] + reset * b[2]);
  Value gap = Widen(hidden) - candidate;
  return Narrowed({candidate + keep * gap, Concat({reset, keep, candidate, gap, b[2]}, 1)},
                  from_input.dtype());
}

Values GruBackward(const Value& next_grad, const Value& saved, bool has_bias) {
  Values parts = Gates(saved, {}, next_grad, 5);
  const Value &reset = parts[0], &keep = parts[1], &candidate = parts[2], &gap = parts[3],
              &recalled = parts[4];
  Value grad = Widen(next_grad);
  Value of_candidate = grad * (1 - keep) * (1 - Square(candidate));
  Value of_reset = of_candidate * recalled * SigmoidSlope(reset);
  Value of_keep = grad * gap * SigmoidSlope(keep);
  Value of_input = Concat({of_reset, of_keep, of_candidate}, 1);
  Value of_hidden = Concat({of_reset, of_keep, of_candidate * reset}, 1);
  return Narrowed({of_input, of_hidden, grad * keep, has_bias ? Sum(of_input, {0}) : Value{},
                   has_bias ? Sum(of_hidden, {0}) : Value{}},
                  saved.dtype());
}

}  // namespace torch_tpu::lower
