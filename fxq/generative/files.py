"""From a graph with stand-ins for its layers to an ONNX model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fxq.execution.executor import Values
from fxq.generative.caches import PAST, PRESENT
from fxq.generative.operators import SPELLINGS, STANDARD_DOMAIN
from fxq.generative.states import is_state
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
        if value.shape is not None and str(value.name).startswith(PRESENT) and not is_state(str(value.name)):
            length = "encoder_sequence_length" if ".encoder." in str(value.name) else "total_sequence_length"
            value.shape = ir.Shape(["batch_size", value.shape[1], length, value.shape[3]])
    return model


def ignore_past_at_first_step(graph: ir.Graph, config: Any) -> None:
    """Optimum and transformers.js then pass a flag, and a past that may hold anything.

    Optimum also guesses its heads and their width from the model's `config`. An axis that it gets wrong is left open.
    """

    def constant(name: str, *numbers: int) -> ir.Value:
        tensor = ir.tensor(np.array(numbers), name=name)
        graph.register_initializer(value := ir.val(name, tensor.dtype, [len(numbers)], const_value=tensor))
        return value

    config = getattr(config, "decoder", config)
    heads = getattr(config, "num_attention_heads", 1)
    guesses = {1: ("heads", heads), 3: ("head_size", getattr(config, "hidden_size", 0) // heads)}
    graph.inputs.append(flag := ir.val(_FIRST_STEP, ir.DataType.BOOL, [1]))
    start, axis = constant("past_start", 0), constant("past_axis", 2)
    nodes = [cast := ir.node("Cast", [flag], {"to": ir.DataType.INT64})]
    nodes.append(end := ir.node("Mul", [cast.outputs[0], constant("past_end", np.iinfo(np.int32).max)]))
    pasts: list[Any] = [value for value in graph.inputs if str(value.name).startswith(PAST)]
    for past in pasts:
        shape = list(past.shape)
        nodes.append(cut := ir.node("Slice", [None, start, end.outputs[0], axis]))
        if wrong := {index: name for index, (name, guess) in guesses.items() if guess != shape[index]}:
            past.shape = ir.Shape([wrong.get(index, size) for index, size in enumerate(shape)])
            sizes = constant(f"{past.name}_shape", 0, shape[1], 0, shape[3])  # 0 keeps a size
            nodes.append(ir.node("Reshape", [cut.outputs[0], sizes]))
        past.replace_all_uses_with(nodes[-1].outputs[0])
        cut.replace_input_with(0, past)
    graph.insert_before(graph[0], nodes)
