// One direction of one recurrent layer, as a single recorded op with a backward op of its own.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_tpu::dispatch {

struct Recurrence {
  // "lstm", "gru", "rnn_tanh" or "rnn_relu".
  std::string kind;
  bool reverse;
  // [time, batch, feature]
  at::Tensor input;
  // The initial hidden state, and an LSTM's initial cell state. Each is [batch, width].
  std::vector<at::Tensor> state;
  std::vector<at::Tensor> weights;
  // The length of each sequence, on the device. It is undefined if no sequence ends early.
  at::Tensor lengths;
};

// Whether `Run` can take these tensors. It cannot take those of torch.func, of forward-mode AD or
// of a subclass, and a dispatch mode would not see it.
bool AreOrdinary(at::TensorList tensors);

// Returns the hidden state after every step, and then the final state.
std::vector<at::Tensor> Run(const Recurrence& recurrence);

}  // namespace torch_tpu::dispatch
