"""Which kernel computes each operation, in which formats, and the quantizers that follow from that."""
