"""What transformers and GGUF each call the settings and tensors of a model."""
