"""What an exported file tells of how it was written."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from fxq.errors import FxqError, first_line
from fxq.ir.graph import Graph
from fxq.onnx.writing import ANNOTATION

_CHECKSUM = "sha256"  # with a side file's suffix, a key of the graph's metadata
_FLOATS: dict[Any, torch.dtype] = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.DOUBLE: torch.float64,
}


def read(path: Path, graph: Graph | None = None) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except Exception as error:  # protobuf's, or onnx_ir's
        raise FxqError(f"{path} is cut short, or is not ONNX ({first_line(error)}). Export it again.") from error
    if graph is not None and (names := [value.name for value in model.graph.inputs]) != list(graph.inputs):
        raise FxqError(f"{path} takes {names}, but the model {list(graph.inputs)}. Pass the file that it exported.")
    return model


def write_side_file(model: ir.Model, path: Path, content: bytes) -> None:
    """And list it in the model, which is to be saved beside it."""
    path.write_bytes(content)
    model.graph.metadata_props[_CHECKSUM + path.suffix] = hashlib.sha256(content).hexdigest()


def is_intact(model: ir.Model, file: Path) -> bool:
    """Whether the model lists this side file, as it now is."""
    stated = model.graph.metadata_props.get(_CHECKSUM + file.suffix)
    return stated is not None and file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == stated


def side_files_of(path: Path) -> list[Path]:
    """Those that the graph which fxq wrote at `path` lists, unless the user has changed them."""
    if path.is_file() and any(file != path and file.name.startswith(f"{path.stem}.") for file in path.parent.iterdir()):
        with suppress(FxqError):  # then it is some other kind of file
            model, data = read(path), path.with_name(f"{path.name}.data")
            tensors = (value.const_value for value in model.graph.initializers.values())
            has_data = any(isinstance(t, ir.ExternalTensor) and str(t.location) == data.name for t in tensors)
            suffixes = (key.removeprefix(_CHECKSUM) for key in model.graph.metadata_props if key.startswith(_CHECKSUM))
            listed = [file for file in map(path.with_suffix, suffixes) if is_intact(model, file)]
            return [*listed, *[data] * has_data] if model.producer_name == "fxq" else []
    return []


def fixed_sizes(model: ir.Model, graph: Graph) -> dict[str, int]:
    """Of the axes that the graph leaves dynamic and the file does not."""
    return {
        name: size
        for value, described in zip(model.graph.inputs, graph._signature.inputs, strict=True)
        for axis, name in described.axes.items()
        if value.shape is not None and axis < len(value.shape) and isinstance(size := value.shape[axis], int)
    }


def other_float_type(model: ir.Model, graph: Graph) -> torch.dtype | None:
    """That of the file's inputs and outputs, if they are not the model's."""
    values, variables = (*model.graph.inputs, *model.graph.outputs), (*graph.inputs.values(), *graph.outputs.values())
    types = ((_FLOATS.get(value.dtype), v) for value, v in zip(values, variables, strict=False) if v.is_tensor)
    return next((dtype for dtype, variable in types if dtype not in (None, variable.dtype)), None)


def has_codes(model: ir.Model) -> bool:
    return any(v.dtype and v.dtype.bitwidth <= 16 and v.dtype != ir.DataType.BOOL for v in _stored_values(model))


def is_annotated_float(model: ir.Model) -> bool:
    """Whether its quantization stands in annotations alone."""
    values = (value for node in model.graph for value in (*node.inputs, *node.outputs) if value)
    return any(value.dtype == ir.DataType.FLOAT and value.meta.get(ANNOTATION) for value in values)


def first_altered(model: ir.Model, fresh: ir.Model) -> str | None:
    """Of the stored tensors that differ from those of a fresh export, the one that the graph reads first."""
    right = fresh.graph.initializers
    return next((v.name for v in _stored_values(model) if v.name in right and not _is_same(v, right[v.name])), None)


def _stored_values(model: ir.Model) -> Iterator[Any]:
    return (value for node in model.graph.all_nodes() for value in node.inputs if value and value.is_initializer())


def _is_same(one: ir.Value, other: ir.Value) -> bool:
    first, second = (value.const_value.numpy() for value in (one, other))  # type: ignore[union-attr]
    if first.dtype == second.dtype == np.float32 and first.shape == second.shape:
        return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)  # folding may round otherwise elsewhere
    return first.shape == second.shape and first.tobytes() == second.tobytes()
