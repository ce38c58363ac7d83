"""Computing in true float32. The errors of autocast and of TF32 are as large as those that fxq measures."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_backends: Any = torch.backends
_SETTINGS = {
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
}
# The settings belong to the process, so the last thread to leave restores them.
_lock = threading.Lock()
_holders: list[None] = []
_replaced: list[tuple[Any, str]] = []


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _SETTINGS):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Do not capture inside: `torch.export` reads these settings through their older names, which then raise."""
    with _lock:
        _holders.append(None)
        for setting in _SETTINGS.get(device.type, ()):
            if setting.fp32_precision not in ("ieee", "none"):
                _replaced.append((setting, setting.fp32_precision))
                setting.fp32_precision = "ieee"
    try:
        with without_autocast():
            yield
    finally:
        with _lock:
            _holders.pop()
            while _replaced and not _holders:
                setting, before = _replaced.pop()
                setting.fp32_precision = before
