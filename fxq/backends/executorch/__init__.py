"""ExecuTorch's .pte files, for XNNPACK."""

from fxq.planning.backend import Backend

BACKENDS: list[Backend] = []
