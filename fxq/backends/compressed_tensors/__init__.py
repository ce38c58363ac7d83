"""compressed-tensors checkpoints, for vLLM and transformers."""

from fxq.backends.compressed_tensors.backend import Vllm

BACKENDS = [Vllm()]
