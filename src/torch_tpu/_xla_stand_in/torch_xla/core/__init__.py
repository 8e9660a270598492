"""The substitute for `torch_xla.core`."""
