"""Computing in true float32. The errors of autocast and of TF32 are as large as those that fxq measures."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxq._support.threads import exclusively

_backends: Any = torch.backends
# Each inherits from those before it, and reads as if it were set itself. In this order, only those that are set change.
_SETTINGS = {
    "cuda": (_backends, _backends.cudnn, _backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": (_backends, _backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
}


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _SETTINGS):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Do not capture inside: `torch.export` reads these settings through their older names, which then raise."""
    with without_autocast(), ExitStack() as restore:
        if device.type == "cuda" or any(_lowered(device)):  # on the CPU, threads that only compute need not take turns
            restore.enter_context(exclusively())
        for setting in _lowered(device):
            restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        yield


@contextmanager
def without_inherited_precision() -> Iterator[None]:
    """For `torch.export`, which writes back what each backend inherits as if it were that backend's own setting."""
    with exclusively(), ExitStack() as restore:
        restore.callback(setattr, _backends, "fp32_precision", _backends.fp32_precision)
        _backends.fp32_precision = "none"
        yield


def _lowered(device: torch.device) -> Iterator[Any]:
    return (setting for setting in _SETTINGS.get(device.type, ()) if setting.fp32_precision not in ("ieee", "none"))
