"""QDQ ONNX."""
