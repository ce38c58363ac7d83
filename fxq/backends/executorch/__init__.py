"""ExecuTorch's .pte files, for XNNPACK."""

from fxq.backends.executorch.backend import ExecuTorch

BACKENDS = [ExecuTorch()]
