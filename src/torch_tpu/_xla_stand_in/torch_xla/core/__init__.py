"""As in PyTorch/XLA."""
