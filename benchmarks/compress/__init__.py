"""`minqat compress` on public models, beside ONNX Runtime's quantizer."""
