"""`quantize` and `prepare_qat`, and their options."""
