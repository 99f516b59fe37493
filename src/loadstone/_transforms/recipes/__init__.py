"""Pure functions from one mapping of lazy tensors to another."""
