"""Writing an ONNX file, which takes the old one's place only once it has passed its check."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxq._support.files import PathLike, replacing, writable
from fxq._support.leftovers import side_files_of
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq.errors import FxqError, NotRunWarning, SpeedWarning, check_choice, suggest, warn
from fxq.ir.float32 import with_float_interface
from fxq.ir.graph import Graph
from fxq.ir.signature import Signature
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.onnx import float16, ncnn_files, opsets, side_files
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.checking import FileCheck
from fxq.onnx.chip import FILE_FORMATS
from fxq.onnx.onnx_model import build_model, save_model


@exclusively()
@without_autocast()
def write_onnx(
    graph: Graph,
    backend: OnnxBackend,
    path: PathLike,
    *,
    file_format: str = "qdq",
    opset: int = opsets.DEFAULT_OPSET,
    sizes: Mapping[str, int] | None = None,
    float_type: torch.dtype | None = None,
    check: bool = False,
) -> None:
    writable(path)
    _check_format(graph, file_format, Path(path))
    opsets.check_opset(graph, opset, has_qdq=file_format == "qdq")
    if float_type is not None and graph._has_integer_outputs:
        raise FxqError("This model has integer outputs. Leave out float_type.")
    graph = graph if float_type is None else with_float_interface(graph, float_type)
    is_ncnn = file_format == "ncnn"
    sizes = {**(ncnn_files.one_sample(graph) if is_ncnn else {}), **(sizes or {})}
    signature = _with_sizes(graph._signature, sizes, fix_all=backend.target.static_graph)
    if signature != graph._signature:
        graph = graph._fork()
        graph._signature = signature
    model, side_text = build_model(graph, backend, file_format, opset)
    with replacing(path, side_files_of) as scratch:
        if is_ncnn and ncnn_files.can_convert():
            ncnn_files.write_ncnn(graph, model, side_text or "", scratch)
        elif side_text is not None and not is_ncnn:
            scratch.with_suffix(".encodings").write_text(side_text, encoding="utf-8")
        save_model(model, scratch)
        if opset < opsets.LOWEST_TRANSLATED:
            opsets.check_downgraded(scratch, opset)
        not_run = FileCheck(graph, backend, file_format, opset).run(model, scratch) if check else None
        if check and is_ncnn and ncnn_files.can_convert():
            not_run = ncnn_files.check_ncnn(graph, scratch)
        if file_format == "qdq" and backend.compensate(model.graph):
            RemoveUnusedNodesPass()(model)
            scratch.with_name(f"{scratch.name}.data").unlink(missing_ok=True)
            save_model(model, scratch)
        wants_float16 = backend.is_strongly_typed and file_format == "qdq" and float_type != torch.float32
        # After the check, which in float32 can tell a fault from rounding.
        if wants_float16 and opset >= float16.LOWEST_OPSET and (why := float16.rewrite(graph, model, scratch)):
            warn(f"{path} keeps float32, which is slower: {why}.", SpeedWarning)
    if is_ncnn and not ncnn_files.can_convert():
        warn(f"{path} is only a float graph. For ncnn's int8 files and table, install the 'ncnn' extra.", NotRunWarning)
    elif not_run:
        warn(f"{path} was written, but not compared with the simulation: {not_run}.", NotRunWarning)


def in_standard_operators(graph: Graph, backend: OnnxBackend) -> OnnxBackend:
    """The target to write with, so that the file holds no runtime's own kernel for packed weights."""
    is_packed = any(isinstance(module, DynamicQuantizer) and module.format.block for module in graph.modules())
    return OnnxBackend(backend.target) if is_packed else backend


def _check_format(graph: Graph, file_format: str, path: Path) -> None:
    check_choice("format", file_format, FILE_FORMATS)
    if file_format != "qdq":
        side_files.check_describable(graph, file_format)
        if path.suffix in side_files.SUFFIXES[file_format]:
            raise FxqError(f"{path} is the name of a side file. Name the graph, such as {path.with_suffix('.onnx')}.")
        return
    for module in graph.modules():
        if isinstance(module, ActivationQuantizer) and module.format.rounding != "half_even":
            raise FxqError(
                f"QuantizeLinear rounds half to even, not {module.format.rounding}. Export with format='encodings', "
                "whose side file holds the mode."
            )


def _with_sizes(signature: Signature, sizes: Mapping[str, int], *, fix_all: bool) -> Signature:
    """With the axes in `sizes` fixed. `fix_all` fixes the others at the example's size."""
    names = dict.fromkeys(name for described in signature.inputs for name in described.axes.values())
    for name, size in sizes.items():
        if name not in names:
            raise FxqError(f"The model has no dynamic axis {name!r}. {suggest(name, names)}")
        if type(size) is not int or size < 1:
            raise FxqError(f"The size of {name!r} must be a positive integer, not {size!r}.")
    inputs = tuple(
        dataclasses.replace(
            described,
            shape=tuple(sizes.get(described.axes.get(axis, ""), size) for axis, size in enumerate(described.shape)),
            axes={axis: name for axis, name in described.axes.items() if name not in sizes and not fix_all},
        )
        for described in signature.inputs
    )
    signature.check([torch.empty(described.shape, dtype=described.dtype, device="meta") for described in inputs])
    return signature.with_inputs(inputs)
