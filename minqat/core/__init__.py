"""Tensors, the tape, autograd, and graphs."""
