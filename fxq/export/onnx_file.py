"""From a graph to an ONNX file."""

import re
from importlib.metadata import version

import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.rewriter
import torch
from onnx_ir.passes import common as passes
from onnxscript.rewriter.rules.common import fuse_pad_into_conv_rule

from fxq._files import PathLike, replacing, writable
from fxq.capture.exporting import export, quiet_tracing
from fxq.errors import FxqError, first_line
from fxq.export.lowering import lower
from fxq.export.markers import MarkedGraph
from fxq.ir import operators
from fxq.ir.graph import Graph
from fxq.ir.signature import Signature
from fxq.targets.runtimes import Target

OPSET, IR_VERSION = 21, 10
# Protobuf stops at 2 GiB; the rest is left for the nodes.
_MOST_EMBEDDED_BYTES = (2 << 30) - (64 << 20)


def write_onnx(graph: Graph, target: Target, path: PathLike) -> None:
    writable(path)
    model = _to_onnx(graph if graph.device.type == "cpu" else graph.copy().cpu(), target)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    with replacing(path) as scratch:
        external = f"{scratch.name}.data" if size > _MOST_EMBEDDED_BYTES else None
        ir.save(model, scratch, format="protobuf", external_data=external)


def _to_onnx(graph: Graph, target: Target) -> ir.Model:
    marked = MarkedGraph(graph, target)
    model = _translate(marked, graph._signature)
    _simplify(model)
    lower(model, marked.markers(), target)
    passes.RemoveUnusedNodesPass()(model)
    _name_interface(model, graph._signature)
    # The exporter's metadata holds stack traces, with local paths.
    passes.ClearMetadataAndDocStringPass()(model)
    for value in (
        *model.graph.inputs,
        *model.graph.initializers.values(),
        *(v for n in model.graph.all_nodes() for v in n.outputs),
    ):
        value.metadata_props.clear()
    model.graph.name, model.ir_version = graph.name, IR_VERSION
    model.producer_name, model.producer_version = "fxq", version("fxq")
    return model


def _translate(marked: MarkedGraph, signature: Signature) -> ir.Model:
    examples = [torch.empty(described.shape, dtype=described.dtype) for described in signature.inputs]
    translations = {target: custom.onnx for target, custom in operators.CUSTOM.items()}
    try:
        with quiet_tracing():
            program = export(marked, examples, [described.axes for described in signature.inputs])
            result = torch.onnx.export(
                program,
                opset_version=OPSET,
                custom_translation_table=translations,
                optimize=False,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise FxqError(
            f"The model cannot be written as ONNX: {first_line(cause)}. Use other operators there, or give yours a "
            "translation with fxq.register_operator."
        ) from error
    assert result is not None
    return result.model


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
        # ONNX Runtime's integer kernel refuses the attribute, even at its default.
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
