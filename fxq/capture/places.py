"""Which line of the user's code is making a call."""

import os
from pathlib import Path

import torch

from fxq._support import internals
from fxq._support.internals import callers

_MODULE = torch.nn.modules.module.__file__
_TORCH, _LAYERS = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, _MODULE))


@torch.compiler.assume_constant_result
def place_of_call(handler: str) -> str:
    """Of the one that a function in the file `handler` is now handling."""
    frames = callers()
    next(file for file, _ in frames if file == handler)
    file, line = next(((file, line) for file, line in frames if _is_model_code(file)), ("", 0))
    return f"{'' if file.startswith('<') else file}:{line}"  # fx names its code anew in each copy


def _is_model_code(file: str) -> bool:
    """The rest of PyTorch only passes calls on, and not by the same way when it traces."""
    if file == internals.__file__:
        return False
    return not file.startswith(_TORCH) or (file.startswith(_LAYERS) and file != _MODULE)
