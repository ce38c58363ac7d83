"""From batches to arguments, and from PyTorch to a Graph."""
