"""From a graph to an ONNX file."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.rewriter
import torch
from onnx_ir.passes import common as passes
from onnxscript.rewriter.rules.common import fuse_pad_into_conv_rule

from fxq._support.files import PathLike, replacing, writable
from fxq._support.leftovers import side_files_of
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq._version import VERSION
from fxq.errors import FxqError, check_choice, suggest
from fxq.export import opsets, side_files
from fxq.export.lowering import Lowering
from fxq.export.markers import MarkedGraph
from fxq.export.side_files import FloatLowering
from fxq.export.translation import translate
from fxq.ir.graph import Graph
from fxq.ir.signature import Signature
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.targets.target import FILE_FORMATS, Target

# Protobuf stops at 2 GiB; the rest is left for the nodes.
_MOST_EMBEDDED_BYTES = (2 << 30) - (64 << 20)


@exclusively()
@without_autocast()
def write_onnx(
    graph: Graph,
    target: Target,
    path: PathLike,
    *,
    file_format: str = "qdq",
    opset: int = opsets.DEFAULT_OPSET,
    sizes: Mapping[str, int] | None = None,
) -> None:
    writable(path)
    _check_format(graph, file_format, Path(path))
    opsets.check_opset(graph, opset, has_qdq=file_format == "qdq")
    signature = _with_sizes(graph._signature, sizes or {}, fix_all=target.static_graph)
    plan = target._plan_for(graph)
    marked = MarkedGraph(graph._on_cpu(), plan, has_qdq=file_format == "qdq")
    model = translate(marked, signature.inputs, max(opset, opsets.LOWEST_TRANSLATED))
    _simplify(model)
    lowering = (Lowering if file_format == "qdq" else FloatLowering)(model.graph, plan, opset)
    lowering.run(marked.markers())
    if file_format == "qdq":
        target._runtime.polish(model.graph)
    if opset < opsets.LOWEST_TRANSLATED:
        opsets.downgrade(model, opset)
    passes.RemoveUnusedNodesPass()(model)
    _name_interface(model, signature)
    _describe(model, graph.name, opset)
    with replacing(path, side_files_of) as scratch:
        if isinstance(lowering, FloatLowering):
            lowering.annotate()
            text = lowering.ncnn() if file_format == "ncnn" else lowering.encodings()
            scratch.with_suffix(side_files.SUFFIXES[file_format]).write_text(text, encoding="utf-8")
        save_model(model, scratch)
        if opset < opsets.LOWEST_TRANSLATED:
            opsets.check_downgraded(scratch, opset)


def save_model(model: ir.Model, path: Path) -> None:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if size > _MOST_EMBEDDED_BYTES else None)


def _check_format(graph: Graph, file_format: str, path: Path) -> None:
    check_choice("format", file_format, FILE_FORMATS)
    if file_format != "qdq":
        side_files.check_describable(graph, file_format)
        if path.suffix == side_files.SUFFIXES[file_format]:
            raise FxqError(f"{path} is the name of the side file. Name the graph, such as {path.with_suffix('.onnx')}.")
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
    return dataclasses.replace(signature, inputs=inputs)


def _describe(model: ir.Model, name: str, opset: int) -> None:
    # The exporter's metadata holds stack traces, with local paths.
    passes.ClearMetadataAndDocStringPass()(model)
    computed = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *computed):
        value.metadata_props.clear()
    model.graph.name, model.ir_version = name, opsets.IR_VERSIONS[opset]
    model.producer_name, model.producer_version = "fxq", VERSION


def _simplify(model: ir.Model) -> None:
    """Not onnxscript's whole optimizer: that takes `x + 1e-8` for `x`, and so removes guards against division by 0."""
    passes.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    onnxscript.rewriter.rewrite(model, [fuse_pad_into_conv_rule])
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    for node in model.graph.all_nodes():
        # Integer kernels refuse the attribute, even at its default.
        if node.op_type == "AveragePool" and set(node.attributes.get_ints("dilations", ())) == {1}:
            del node.attributes["dilations"]


def _name_interface(model: ir.Model, signature: Signature) -> None:
    graph = model.graph
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:  # each name needs a value of its own
            graph.append(node := ir.node("Identity", [value]))
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = node.outputs[0]
    axes = {
        str(value.shape[axis]): name  # type: ignore[index]
        for value, described in zip(graph.inputs, signature.inputs, strict=True)
        for axis, name in described.axes.items()
    }
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.shape is not None and value.shape.is_dynamic():
            value.shape = ir.Shape([_renamed(size, axes) for size in value.shape])
    names = (*(described.name for described in signature.inputs), *signature.output_names)
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
    passes.NameFixPass()(model)


def _renamed(size: int | ir.SymbolicDim, axes: dict[str, str]) -> int | str | None:
    if isinstance(size, int) or size.value is None:
        return size if isinstance(size, int) else None
    return axes.get(size.value) or re.sub(r"\bs\d+\b", lambda symbol: axes.get(symbol[0], symbol[0]), size.value)
