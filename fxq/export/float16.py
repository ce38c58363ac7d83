"""Float16 between the quantized layers, for a runtime that computes in whatever type the file has.

Inputs and outputs keep their types. So does what no quantizer precedes, such as positions and their angles.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fxq.execution.executor import Executor
from fxq.execution.meter import sqnr_between
from fxq.export.integer_outputs import Dequantizing
from fxq.export.probes import first_probes
from fxq.export.writing import ANNOTATION
from fxq.ir.graph import Graph
from fxq.targets.sessions import PlainSession

LOWEST_OPSET = 19  # for scales of that type
EXACT_DB = 45.0  # beyond this, its own rounding decides
_FLOAT, _HALF, _LIMITS = ir.DataType.FLOAT, ir.DataType.FLOAT16, np.finfo(np.float16)
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_FLOAT32_ONLY = ("DFT", "NonMaxSuppression", "Range", "STFT")
_MOST_LOSS_DB = 2.0


def narrow_floats(model: ir.Model) -> None:
    graph = passes.ShapeInferencePass(check_type=False, strict_mode=False)(model).model.graph
    narrowed, converted = set[ir.Value](), dict[tuple[ir.Value, ir.DataType], ir.Value]()

    def in_type(value: ir.Value, dtype: ir.DataType, reader: ir.Node, *, is_scale: bool = False) -> ir.Value:
        if (value, dtype) not in converted:
            converted[value, dtype] = _stored(graph, value, is_scale) or _cast(graph, value, dtype, reader)
        return converted[value, dtype]

    has_bodies = any(own.type == ir.AttributeType.GRAPH for node in graph for own in node.attributes.values())
    for node in [] if has_bodies else list(graph):
        is_reached = node.op_type in _QUANTIZING or not narrowed.isdisjoint(node.inputs)
        is_half = is_reached and node.op_type not in _FLOAT32_ONLY
        for port, value in enumerate(node.inputs):
            if value in narrowed and not is_half:
                node.replace_input_with(port, in_type(value, _FLOAT, node))
            elif is_half and value and value.dtype == _FLOAT and (node.op_type, port) != ("Resize", 2):
                is_scale = node.op_type in _QUANTIZING and port == 1
                node.replace_input_with(port, in_type(value, _HALF, node, is_scale=is_scale))
        if is_half and node.op_type == "Cast" and node.attributes.get_int("to") == _FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for output in (own for own in node.outputs if is_half and own.dtype == _FLOAT):
            output.type = ir.TensorType(_HALF)
            narrowed.add(output)
    for index, output in enumerate(graph.outputs):
        if output in narrowed:
            name, output.name = output.name, f"{output.name}/float16"
            graph.outputs[index] = _cast(graph, output, _FLOAT, None)
            graph.outputs[index].name = name
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    for node in (node for node in graph if node.op_type == "DequantizeLinear"):
        codes, scale = node.inputs[:2]
        if codes and scale and ANNOTATION in codes.meta:
            codes.meta[ANNOTATION]["SCALE_TENSOR"] = scale.name


def has_float16_scales(model: ir.Model) -> bool:
    return any(node.op_type in _QUANTIZING and node.inputs[1].dtype == _HALF for node in model.graph)  # type: ignore[union-attr]


def is_as_accurate(graph: Graph, model: ir.Model, path: Path) -> bool:
    """Whether the file is about as near the float model as the simulation is. An overflow shows here."""
    feed = next(first_probes(graph))
    try:
        reference, simulated = (Executor(graph, quantized=acts)(feed) for acts in (False, True))
        actual = Dequantizing(PlainSession(path), model, list(graph.outputs))(feed.inputs)
        found, expected = (sqnr_between(graph, reference, own, feed) for own in (actual, simulated))
    except Exception:  # a runtime's errors share no base class
        return False
    return found >= min(expected - _MOST_LOSS_DB, EXACT_DB)


def _stored(graph: ir.Graph, value: ir.Value, is_scale: bool) -> ir.Value | None:
    """Finite values stay finite, and scales positive."""
    if not value.is_initializer() or value.const_value is None:
        return None
    wide, name = value.const_value.numpy(), f"{value.name}.float16"
    clipped = np.clip(wide, _LIMITS.smallest_subnormal if is_scale else _LIMITS.min, _LIMITS.max)
    tensor = ir.tensor(np.where(np.isfinite(wide), clipped, wide).astype(np.float16), name=name)
    graph.register_initializer(stored := ir.val(name, _HALF, wide.shape, const_value=tensor))
    return stored


def _cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, reader: ir.Node | None) -> ir.Value:
    cast = ir.node("Cast", [value], {"to": dtype}, name=f"{value.name}/Cast")
    cast.outputs[0].name, cast.outputs[0].type, cast.outputs[0].shape = cast.name, ir.TensorType(dtype), value.shape
    if reader:
        graph.insert_before(reader, cast)
    else:
        graph.append(cast)
    return cast.outputs[0]
