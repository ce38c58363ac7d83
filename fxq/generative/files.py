"""From a graph with stand-ins for its layers to an ONNX model."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fxq.execution.executor import Values
from fxq.generative.caches import PAST
from fxq.generative.operators import SPELLINGS, STANDARD_DOMAIN
from fxq.ir.graph import Graph
from fxq.ir.plan import Plan
from fxq.onnx.dialect import Dialect
from fxq.onnx.lowering import Lowering
from fxq.onnx.markers import Marker
from fxq.onnx.onnx_model import finish_model, simplified
from fxq.onnx.translation import spell

_FIRST_STEP = "use_cache_branch"


def build(graph: Graph, markers: Sequence[Marker], plan: Plan[Dialect], opset: int) -> ir.Model:
    """`markers` and `plan` are those of the quantized graph."""

    def run(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        values = Values(zip(graph.inputs.values(), inputs, strict=True))
        for op in graph.operations.values():
            values.update(op._results(spell(op, *op._call(values.__getitem__), SPELLINGS.get(op._operator))))
        return tuple(values[output] for output in graph.outputs.values())

    model = simplified(graph, run, opset)
    Lowering(model.graph, plan, opset).run(markers)
    for node in model.graph:
        node.domain = "" if node.domain == STANDARD_DOMAIN else node.domain
    model.opset_imports.pop(STANDARD_DOMAIN, None)
    plan.backend.steer_clear(model.graph)
    finish_model(model, graph, opset)
    for value in [value for value in model.graph.inputs if value.name == "position_ids" and not value.uses()]:
        model.graph.inputs.remove(value)
    for value in model.graph.outputs:  # the sizes that tracing gives are sums, which no reader understands
        if value.shape is not None and str(value.name).startswith("present"):
            length = "encoder_sequence_length" if ".encoder." in str(value.name) else "total_sequence_length"
            value.shape = ir.Shape(["batch_size", value.shape[1], length, value.shape[3]])
    if any(".encoder." in str(value.name) for value in model.graph.inputs):
        _ignore_past_at_first_step(model.graph)
    return model


def _ignore_past_at_first_step(graph: ir.Graph) -> None:
    """Optimum and transformers.js then pass a flag, and a past that may hold anything."""

    def constant(name: str, number: int) -> ir.Value:
        graph.register_initializer(
            value := ir.val(name, ir.DataType.INT64, [1], const_value=ir.tensor(np.array([number]), name=name))
        )
        return value

    graph.inputs.append(flag := ir.val(_FIRST_STEP, ir.DataType.BOOL, [1]))
    start, axis = constant("past_start", 0), constant("past_axis", 2)
    nodes = [cast := ir.node("Cast", [flag], {"to": ir.DataType.INT64})]
    nodes.append(end := ir.node("Mul", [cast.outputs[0], constant("past_end", np.iinfo(np.int32).max)]))
    for past in (value for value in graph.inputs if str(value.name).startswith(PAST)):
        nodes.append(cut := ir.node("Slice", [None, start, end.outputs[0], axis]))
        past.replace_all_uses_with(cut.outputs[0])
        cut.replace_input_with(0, past)
    graph.insert_before(graph[0], nodes)
