"""Tokenizers: from a model folder to GGUF's metadata, and back."""
