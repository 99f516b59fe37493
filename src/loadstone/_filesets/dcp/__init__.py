"""PyTorch's distributed checkpoints."""
