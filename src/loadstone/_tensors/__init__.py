"""What a tensor is: the public Tensor, and the operations that make one from others."""
