"""From a graph to an ONNX model."""

import re
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.rewriter
from onnx_ir.passes import common as passes
from onnxscript.rewriter.rules.common._fuse_pad_into_conv import FuseConvPad
from torch import Tensor, nn

from fxq._version import VERSION
from fxq.execution.comparing import Run
from fxq.ir.graph import Graph
from fxq.ir.signature import Signature
from fxq.onnx import opsets
from fxq.onnx.dialect import Dialect
from fxq.onnx.integer_outputs import give_codes
from fxq.onnx.lowering import Lowering
from fxq.onnx.markers import Marking
from fxq.onnx.side_files import FloatLowering
from fxq.onnx.size_check import insert_size_check
from fxq.onnx.translation import translate

# Protobuf stops at 2 GiB; the rest is left for the nodes.
_MOST_EMBEDDED_BYTES = (2 << 30) - (64 << 20)


def build_model(graph: Graph, backend: Dialect, opset: int, *, has_qdq: bool) -> tuple[ir.Model, Any]:
    """And the lowering, which without Q and DQ holds the scales for a side file."""
    plan = backend._plan_for(graph)
    marking = Marking(on_cpu := graph._on_cpu(), plan, has_qdq)
    model = simplified(on_cpu, marking.run, opset)
    lowering = (Lowering if has_qdq else FloatLowering)(model.graph, plan, opset)
    lowering.run(marking.markers)
    if has_qdq:
        backend.steer_clear(model.graph)
    if has_qdq and graph._has_integer_outputs:
        give_codes(model, graph)
    insert_size_check(model.graph, graph._signature)
    finish_model(model, graph, opset)
    if isinstance(lowering, FloatLowering):
        lowering.annotate()
    return model, lowering


def finish_model(model: ir.Model, graph: Graph, opset: int) -> None:
    if opset < opsets.LOWEST_TRANSLATED:
        opsets.downgrade(model, opset)
    passes.RemoveUnusedNodesPass()(model)
    _name_interface(model, graph._signature)
    _describe(model, graph.name, opset)


def save_model(model: ir.Model, path: Path, most_embedded: int | None = None) -> None:
    most_embedded = _MOST_EMBEDDED_BYTES if most_embedded is None else most_embedded
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    (data := path.with_name(f"{path.name}.data")).unlink(missing_ok=True)  # of an earlier state of this model
    ir.save(model, path, format="protobuf", external_data=data.name if size > most_embedded else None)


def _describe(model: ir.Model, name: str, opset: int) -> None:
    # The exporter's metadata holds stack traces, with local paths.
    passes.ClearMetadataAndDocStringPass()(model)
    computed = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *computed):
        value.metadata_props.clear()
    model.graph.name, model.ir_version = name, opsets.IR_VERSIONS[opset]
    model.producer_name, model.producer_version = "fxq", VERSION


class _Traced(nn.Module):
    def __init__(self, graph: Graph, run: Run) -> None:
        super().__init__()
        self.stored, self.run = graph._compiled(), run

    def forward(self, *tensors: Tensor) -> Any:
        return self.run(tensors)


def simplified(graph: Graph, run: Run, opset: int) -> ir.Model:
    """The trace of `run`, which computes `graph`.

    Not by onnxscript's whole optimizer: that takes `x + 1e-8` for `x`, and so removes guards against division by 0.
    """
    model = translate(_Traced(graph, run), graph._signature.inputs, max(opset, opsets.LOWEST_TRANSLATED))
    passes.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    onnxscript.rewriter.rewrite(model, [FuseConvPad.rule()])  # the public instance would keep the graph alive
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    for node in model.graph.all_nodes():
        # Integer kernels refuse the attribute, even at its default.
        if node.op_type == "AveragePool" and set(node.attributes.get_ints("dilations", ())) == {1}:
            del node.attributes["dilations"]
    return model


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
