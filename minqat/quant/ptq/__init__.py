"""Post-training quantization: what needs no gradient."""
