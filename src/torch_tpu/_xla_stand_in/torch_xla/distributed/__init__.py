"""The substitute for `torch_xla.distributed`."""
