"""Quantization parameters, and tensors as they are stored. Nothing here chooses a range."""
