"""Float16 between the quantized layers, for a runtime that computes in whatever type the file has.

Inputs and outputs keep their types. So does what no quantizer precedes, such as positions and their angles, and what
float16 cannot hold.
"""

import importlib.util
import tempfile
from collections.abc import Set
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fxq.backends.tensorrt.overflow import QUANTIZING, fit_to_float16
from fxq.backends.tensorrt.session import Float16Session
from fxq.errors import first_line
from fxq.execution.artifacts import FLOAT16_DB
from fxq.execution.comparing import compare
from fxq.execution.executor import Executor, watching_randomness
from fxq.execution.probes import first_probes, first_that_runs
from fxq.execution.sample import resized
from fxq.ir.graph import Graph
from fxq.onnx.integer_outputs import dequantizing, output_grids
from fxq.onnx.onnx_model import save_model
from fxq.onnx.writing import ANNOTATION

_LOWEST_OPSET = 19  # for scales of that type
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_FLOAT32_ONLY = ("DFT", "NonMaxSuppression", "Range", "STFT")


def rewrite(graph: Graph, model: ir.Model, path: Path) -> str | None:
    """Replace the float32 file at `path`, which holds `model`. Returns why it stays instead, if so."""
    has_bodies = any(given.type == ir.AttributeType.GRAPH for node in model.graph for given in node.attributes.values())
    if (
        has_bodies
        or model.opset_imports[""] < _LOWEST_OPSET
        or not any(node.op_type in QUANTIZING for node in model.graph)
    ):
        return None
    if importlib.util.find_spec("onnxruntime") is None:
        return "it takes the 'onnxruntime' extra to tell what would overflow"
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, watching_randomness(graph.device) as was_random:
        if (probe := first_that_runs(Executor(graph, quantized=True), first_probes(graph))) is None:
            return "it takes real data to tell what would overflow, and a loaded model has none"
        batches = [probe[0], *(resized(graph, inputs, {}) for inputs in graph._extremes)]
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        try:
            _narrow(model, fit_to_float16(model.graph, path, batches, are_made_up=not graph._sample))
            save_model(model, narrow := Path(folder, path.name))
            comparison = compare(graph, dequantizing(Float16Session(narrow), output_grids(model)), batches)
        except OSError:
            raise
        except Exception as error:  # a runtime's errors share no base class
            return f"ONNX Runtime could not try it in float16 ({first_line(error)})"
        if not was_random() and (output := comparison.wrong_output(FLOAT16_DB)):
            return f"float16 would spoil {output!r} ({comparison.sqnr:.1f} dB in all, not {comparison.predicted:.1f})"
        path.with_name(f"{path.name}.data").unlink(missing_ok=True)
        for file in Path(folder).iterdir():
            file.replace(path.with_name(file.name))
    return None


def _narrow(model: ir.Model, kept: Set[ir.Node]) -> None:
    graph = model.graph
    reached, narrowed = set[ir.Value](), set[ir.Value]()
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def in_type(value: ir.Value, dtype: ir.DataType, reader: ir.Node, *, is_scale: bool = False) -> ir.Value:
        if (value, dtype) not in converted:
            converted[value, dtype] = _stored(graph, value, is_scale) or _cast(graph, value, dtype, reader)
        return converted[value, dtype]

    for node in list(graph):
        is_reached = node.op_type in QUANTIZING or not reached.isdisjoint(node.inputs)
        is_half = is_reached and node not in kept and node.op_type not in _FLOAT32_ONLY
        for port, value in enumerate(node.inputs):
            if value in narrowed and not is_half:
                node.replace_input_with(port, in_type(value, _FLOAT, node))
            elif is_half and value and value.dtype == _FLOAT and (node.op_type, port) != ("Resize", 2):
                is_scale = node.op_type in QUANTIZING and port == 1
                node.replace_input_with(port, in_type(value, _HALF, node, is_scale=is_scale))
        if is_half and node.op_type == "Cast" and node.attributes.get_int("to") == _FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for output in (value for value in node.outputs if is_reached and value.dtype == _FLOAT):
            reached.add(output)
            if is_half:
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


def _stored(graph: ir.Graph, value: ir.Value, is_scale: bool) -> ir.Value | None:
    """Scales stay positive."""
    if not value.is_initializer() or value.const_value is None:
        return None
    wide, name = value.const_value.numpy(), f"{value.name}.float16"
    wide = np.maximum(wide, np.finfo(np.float16).smallest_subnormal) if is_scale else wide
    tensor = ir.tensor(np.asarray(wide, np.float16), name=name)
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
