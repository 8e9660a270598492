"""The substitute for `torch_xla.experimental`."""
