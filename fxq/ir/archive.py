"""The saved file: safetensors, with a JSON document, a format version and a checksum in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fxq._support.deferred import loaded
from fxq._support.files import PathLike, replacing
from fxq.errors import FxqError, first_line

# Version 2 only adds fields, whose defaults mean what version 1 did. Version 3 adds the plan and renames a tensor.
# Version 4 adds fields, and converted models. Version 5 adds formats to the plan.
FORMAT_VERSION = 5


def write(path: PathLike, document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    try:
        text = json.dumps(document, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise FxqError(f"Cannot save {path}: {error}. Keep only JSON data in graph.extensions.") from error
    if any(tensor.is_meta for tensor in tensors.values()):
        raise FxqError(f"Cannot save {path}: the model is on the meta device. Save it while it has values.")
    packed = {name: loaded(tensor).detach().cpu().contiguous() for name, tensor in tensors.items()}
    # safetensors refuses tensors that share memory, as the scales of a layer that is called several times may.
    firsts = {tensor.untyped_storage().data_ptr(): name for name, tensor in packed.items()}
    packed |= {name: packed[name].clone() for name in packed.keys() - firsts.values()}
    metadata = {"fxq.version": str(FORMAT_VERSION), "fxq.document": text, "fxq.sha256": _checksum(text, packed)}
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file readable by its owner alone
        try:
            safetensors.torch.save_file(packed, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise FxqError(f"Cannot write {path}: {first_line(error)}. Choose another place.") from error
        scratch.chmod(mode)


def read(path: PathLike) -> tuple[str, dict[str, Tensor]]:
    """The text of the document, and the tensors."""
    if not Path(path).is_file():
        raise FxqError(f"Cannot load {path}: there is no such file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copied, since the file is mapped and may be overwritten later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except Exception as error:
        raise FxqError(f"{path} is cut short, or is not an fxq file ({first_line(error)}). Save it again.") from error
    version, text = metadata.get("fxq.version"), metadata.get("fxq.document", "")
    if version is None:
        raise FxqError(f"{path} holds tensors, but no fxq model. Load a file that `save` wrote.")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise FxqError(f"{path} has format version {version:.20}; this fxq reads up to {FORMAT_VERSION}. Upgrade fxq.")
    if metadata.get("fxq.sha256") != _checksum(text, tensors):
        raise FxqError(f"{path} was altered or damaged: its checksum does not match. Copy or save it again.")
    return text, tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}:{tensor.dtype}:{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
