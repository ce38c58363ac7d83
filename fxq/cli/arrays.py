"""Reading files of arrays, and telling the model's inputs from the rest."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from fxq.capture.batches import Binder
from fxq.capture.labels import LABEL_KEYS
from fxq.cli.reading import Reading, counted, named
from fxq.cli.sampling import batched
from fxq.errors import FxqError, first_line, suggest
from fxq.ir.signature import Parameters

SUFFIXES = {".npy", ".npz", ".safetensors"}
_TARGET_WORDS = {"y", "ys", "label", "labels", "target", "targets", "class", "classes"}


def read_arrays(path: Path, bind: Binder, asked: Sequence[str], samples: int, batch_size: int) -> Reading:
    """`asked` names the arrays to take. With a function of the user's in `bind`, that gets all."""
    stored = _load(path)
    for name in asked:
        if name not in stored:
            raise FxqError(f"{path} has no array {name!r}. {suggest(name, stored)}")
    if asked:
        names, by_name = list(asked), bool(bind.select) or _fit_by_name(asked, bind.parameters)
    elif bind.select:
        inputs = [name for name in stored if name not in LABEL_KEYS]
        by_name = len(inputs) != 1 and not _are_unnamed(inputs)
        names = list(stored) if by_name else inputs
    else:
        names, by_name = _inputs_among(path, stored, bind.parameters)
    arrays = {name: _array(path, stored, name) for name in names}
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise FxqError(f"The arrays in {path} must each have one row for each sample, but have {lengths}.")
    rows, others = lengths[names[0]], [name for name in stored if name not in arrays]
    batches = ({name: arrays[name][indices] for name in names} for indices in batched(range(rows), samples, batch_size))
    where = path if len(stored) == 1 else f"{named('array', names)} of {path}"
    return Reading(
        batches if by_name else (tuple(batch.values()) for batch in batches),
        f"{counted(rows, 'sample', at_most=samples)} in {where}",
        [named("array", others)] if others else [],
    )


def _inputs_among(path: Path, stored: Mapping[str, Any], parameters: Parameters) -> tuple[list[str], bool]:
    """The names of the model's inputs, and whether they are those of its parameters."""
    if len(names := list(stored)) == 1:
        return names, False
    declared = parameters.declared - (set(LABEL_KEYS) - parameters.required)
    inputs = [name for name in names if name in declared or not _is_target(name)]
    if _are_unnamed(inputs):
        return _leading(path, stored, inputs, parameters), False
    if _fit_by_name(inputs, parameters):
        taken = [name for name in inputs if name in declared or parameters.more_keywords]
        if taken == inputs or declared <= set(taken):  # or else another may be meant for a parameter that is left
            return taken, True
    else:
        inputs = [name for name in inputs if not _is_target(name)]
        if len(inputs) > 1 and len(declared) == 1:
            inputs = [name for name in inputs if _array(path, stored, name).ndim > 1]  # not classes, or file names
        if len(inputs) == 1 and len(parameters.required) <= 1:
            return inputs, False
    raise FxqError(
        f"Cannot tell how {named('array', names)} of {path} go to forward{parameters}. Name the inputs with --column, "
        "once for each and in the model's order."
    )


def _leading(path: Path, stored: Mapping[str, Any], names: list[str], parameters: Parameters) -> list[str]:
    """As many as the model has parameters for. Only targets may be left over: one array, unlike the inputs."""
    most = len(names) if parameters.more_positional else len(parameters.positional)
    left = names[most:]
    if len(left) > 1 or (left and _array(path, stored, left[0]).shape == _array(path, stored, names[0]).shape):
        raise FxqError(
            f"{path} holds {len(names)} arrays, but the model takes {most}. If they are samples or batches, join them "
            "into one array. Otherwise name the inputs with --column."
        )
    return names[:most]


def _fit_by_name(names: Sequence[str], parameters: Parameters) -> bool:
    if required := parameters.required:
        return required <= set(names)
    declared = parameters.declared
    return any(name in declared and not _is_target(name) for name in names) if declared else parameters.more_keywords


def _are_unnamed(names: Sequence[str]) -> bool:
    """NumPy makes up such names."""
    return bool(names) and all(name.startswith("arr_") for name in names)


def _is_target(name: str) -> bool:
    return not _TARGET_WORDS.isdisjoint(re.split(r"[\W_]", name.lower()))


def _load(path: Path) -> Mapping[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # each of these readers has errors of its own
        raise _unreadable(path, error) from error
    return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else loaded


def _array(path: Path, stored: Mapping[str, Any], name: str) -> Any:
    """NumPy reads an archive's arrays only now, so those that are passed over may be anything."""
    try:
        return stored[name]
    except Exception as error:  # of zipfile, zlib or NumPy
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> FxqError:
    return FxqError(f"Cannot read {path}: {first_line(error)}. Save plain numeric arrays, without pickle.")
