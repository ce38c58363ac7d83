"""Quantization inside a training loop."""
