#pragma once

namespace torch_tpu::dispatch {

// Registers the ops that copy a tensor or read one element of it.
void RegisterCopies();

}  // namespace torch_tpu::dispatch
