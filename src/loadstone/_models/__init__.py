"""Models: tensors with their config and assets."""
