"""What the examples share: the training loop, the loaders, and a decoder for Llama and Qwen."""
