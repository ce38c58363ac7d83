"""Running on integer weights and kernels in PyTorch itself."""
