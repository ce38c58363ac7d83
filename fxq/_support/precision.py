"""Computing in true float32. The errors of autocast and of TF32 are as large as those that fxq measures."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxq._support.threads import exclusively

_backends: Any = torch.backends
_SETTINGS = {
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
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
        if device.type == "cuda" or _lowered(device):  # on the CPU, threads that only compute need not take turns
            restore.enter_context(exclusively())
        for setting in _lowered(device):
            restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        yield


def _lowered(device: torch.device) -> list[Any]:
    return [setting for setting in _SETTINGS.get(device.type, ()) if setting.fp32_precision not in ("ieee", "none")]
