// The gates of LSTM and GRU cells, with the arguments and results of PyTorch's fused cells.
#pragma once

#include "lower/common.h"

namespace torch_tpu::lower {

// Returns the next hidden state, the next cell state, and what LstmBackward needs as `saved`.
Values Lstm(const Value& from_input, const Value& from_hidden, const Value& cell,
            const Optional& input_bias, const Optional& hidden_bias);
// Returns the gradients of the gates' sums, of `cell`, and of a bias.
Values LstmBackward(const Optional& hidden_grad, const Optional& cell_grad, const Value& cell,
                    const Value& next, const Value& saved, bool has_bias);

// Returns the next hidden state, and what GruBackward needs as `saved`.
Values Gru(const Value& from_input, const Value& from_hidden, const Value& hidden,
           const Optional& input_bias, const Optional& hidden_bias);
// Returns the gradients of Gru's arguments.
Values GruBackward(const Value& next_grad, const Value& saved, bool has_bias);

}  // namespace torch_tpu::lower
