#pragma once

namespace torch_tpu::dispatch {

// The path that nn.Transformer and nn.MultiheadAttention take when no gradient is needed.
void RegisterTransformerOps();

}  // namespace torch_tpu::dispatch
