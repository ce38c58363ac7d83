"""Leaving a large checkpoint's weights in their files."""

import functools
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from fxq._support.deferred import Deferred

_SMALLEST_DEFERRED = 1 << 16  # elements
_COMPARED = 256


def defer_weights(model: Any, folder: Path, device: torch.device) -> None:
    """Make a model that was loaded in its own type one of float32, whose large weights are read as they are needed.

    Those that loading has rearranged stay in memory, in their own type.
    """
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(file, "pt") as opened:
            files |= dict.fromkeys(opened.keys(), file)
    replaced: dict[int, nn.Parameter] = {}
    originals = list(model.named_parameters(remove_duplicate=False))
    for path, old in originals:
        if id(old) not in replaced:
            keys = (key for key in (path, path.partition(".")[2], f"{model.base_model_prefix}.{path}") if key in files)
            readers = (functools.partial(_read, files[key], key) for key in keys)
            if old.numel() < _SMALLEST_DEFERRED or not old.is_floating_point():
                new = old.detach().to(device, torch.float32 if old.is_floating_point() else None, copy=True)
            else:
                read = next((own for own in readers if _is_same(own(), old)), old.detach)
                new = Deferred.of(read, old.shape, torch.float32, device)
            replaced[id(old)] = nn.Parameter(new, old.requires_grad)
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, replaced[id(old)])
    for path, old in list(model.named_buffers(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        setattr(
            model.get_submodule(owner),
            name,
            old.to(device, torch.float32 if old.is_floating_point() else None, copy=True),
        )


def _read(file: Path, key: str) -> Tensor:
    """A view of the mapped file, which is let go with it."""
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def _is_same(stored: Tensor, loaded: Tensor) -> bool:
    """Judged by the two ends, so that little of the file is touched."""
    if stored.shape != loaded.shape or not loaded.is_contiguous():
        return False
    first, second = (
        torch.cat([own.view(-1)[:_COMPARED], own.view(-1)[-_COMPARED:]]) for own in (stored, loaded.detach())
    )
    return first.to(second).equal(second)
