#pragma once

namespace torch_tpu::dispatch {

// Registers the kernels behind `scaled_dot_product_attention`.
void RegisterAttention();

}  // namespace torch_tpu::dispatch
