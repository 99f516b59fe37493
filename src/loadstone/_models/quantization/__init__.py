"""Quantisation schemes: which tensors form a group, and the weight that each group stands for."""
