"""Leaving a large checkpoint's weights in their files."""

import functools
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from fxq._support.deferred import Deferred
from fxq.capture.deferring import is_worth_deferring

_COMPARED = 256


def defer_weights(model: Any, folder: Path, device: torch.device) -> None:
    """Make a model that was loaded in its own type one of float32, whose large weights are read as they are needed.

    Its own mapping of the files would keep every page that was read. Weights that loading has rearranged stay in
    memory, in their own type.
    """
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(file, "pt") as opened:
            files |= dict.fromkeys(opened.keys(), file)

    def converted(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)

    def deferred(path: str, weight: Tensor) -> Tensor:
        keys = (key for key in (path, path.partition(".")[2], f"{model.base_model_prefix}.{path}") if key in files)
        readers = (functools.partial(_read, files[key], key) for key in keys)
        read = next((reader for reader in readers if _is_same(reader(), weight)), weight.detach)
        return Deferred.of_rows(lambda rows: read()[rows], weight, torch.float32).to(device)

    replacements = {buffer: converted(buffer) for buffer in model.buffers()}
    for path, weight in model.named_parameters():
        new = deferred(path, weight) if is_worth_deferring(weight) else converted(weight)
        replacements[weight] = nn.Parameter(new, weight.requires_grad)
    for path, old in [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]:
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, replacements[old])


def _read(file: Path, key: str) -> Tensor:
    """A view of the mapped file, which is let go with it."""
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def _is_same(stored: Tensor, loaded: Tensor) -> bool:
    """Judged by the two ends, so that little of the file is touched."""
    if stored.shape != loaded.shape or not loaded.is_contiguous():
        return False
    first, second = (torch.cat([t.view(-1)[:_COMPARED], t.view(-1)[-_COMPARED:]]) for t in (stored, loaded.detach()))
    return first.to(second).equal(second)
