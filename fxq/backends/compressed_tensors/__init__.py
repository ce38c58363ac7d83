"""compressed-tensors checkpoints, for vLLM and transformers."""

from fxq.planning.backend import Backend

BACKENDS: list[Backend] = []
