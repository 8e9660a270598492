// The ops behind nn.LSTM, nn.GRU and nn.RNN. PyTorch's own kernels call a cell for every time step,
// and the time to compile those calls grows faster than their number.
#pragma once

namespace torch_tpu::dispatch {

void RegisterRecurrentLayers();

}  // namespace torch_tpu::dispatch
