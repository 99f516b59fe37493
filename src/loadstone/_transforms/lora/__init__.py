"""Merging LoRA adapters into a model, lazily."""

from loadstone._transforms.lora.merging import merge_adapters

__all__ = ["merge_adapters"]
