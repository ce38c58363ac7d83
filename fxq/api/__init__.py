"""The public interface: `quantize` and `prepare_qat`, what they return, and the names of the back ends."""
