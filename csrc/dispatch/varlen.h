#pragma once

namespace torch_tpu::dispatch {

// Registers the ops of flash attention, which `varlen_attn` calls.
void RegisterVarlenAttention();

}  // namespace torch_tpu::dispatch
