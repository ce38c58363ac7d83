"""Computing in float32, whatever the model's own float type."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from fxq.errors import FxqError
from fxq.ir import storage, wiring
from fxq.ir.graph import Graph
from fxq.ir.types import TensorType, Type
from fxq.ir.views import Variable

_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


def compute_in_float32(graph: Graph) -> None:
    """Convert the inside of the graph. Inputs and outputs keep their types, through casts.

    Scales underflow in float16, and ONNX Runtime's integer kernels read and write float32.
    """
    if not any(variable.is_tensor and variable.dtype in _OTHER_FLOATS for variable in graph.variables.values()):
        return
    inputs = [(variable, variable._node.meta["type"]) for variable in graph.inputs.values()]
    outputs = [(variable, variable.dtype) for variable in graph.outputs.values()]
    for inner in storage.graph_modules(graph.module):
        for node in inner.graph.nodes:
            old = storage.get(inner, node.target) if node.op == "get_attr" else None
            if isinstance(old, Tensor) and old.dtype in _OTHER_FLOATS:
                new = old.detach().float()
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                storage.put(inner, node.target, new)
            if node.op != "output":
                node.meta["type"] = _retyped(node.meta["type"])
    storage.map_arguments(graph.module, _converted)
    for variable, kind in inputs:
        if kind.dtype in _OTHER_FLOATS:
            variable._node.meta["type"] = kind
            graph.insert_after(variable, "to", dtype=torch.float32)
    graph._set_outputs([_cast(variable, dtype) for variable, dtype in outputs])


def with_float_interface(graph: Graph, dtype: torch.dtype) -> Graph:
    """A fork of a graph that computes in float32, whose float inputs and outputs have this type."""
    if dtype not in (torch.float32, *_OTHER_FLOATS):
        raise FxqError(f"float_type is torch.float32, float16, bfloat16 or float64, not {dtype!r}.")
    graph, inputs = graph._fork(), []
    former = list(graph.outputs.values())
    graph._set_outputs([_recast(output, dtype) for output in former])
    graph._erase_unused(former)
    for variable, described in zip(graph.inputs.values(), graph._signature.inputs, strict=True):
        if described.dtype.is_floating_point and described.dtype != dtype:
            if described.dtype == torch.float32:
                graph.insert_after(variable, "to", dtype=torch.float32)
            wiring.rewire({}, {variable._node: TensorType(variable.shape, dtype)})
            described = dataclasses.replace(described, dtype=dtype)
        inputs.append(described)
    graph._signature = graph._signature.with_inputs(inputs)
    return graph


def _cast(value: Variable, dtype: torch.dtype) -> Variable:
    return value if value.dtype == dtype else value.graph.add_operation("to", [value], dtype=dtype).output


def _recast(output: Variable, dtype: torch.dtype) -> Variable:
    """If it is a float. A cast from float32 is replaced, so that nothing is rounded twice."""
    if not output.is_tensor or not output.dtype.is_floating_point or output.dtype == dtype:
        return output
    is_cast = (cast := output.producer) and cast.type == "to" and cast.inputs[0].dtype == torch.float32
    return _cast(cast.inputs[0] if cast and is_cast else output, dtype)


def _retyped(kind: Type) -> Type:
    if isinstance(kind, tuple):
        return tuple(map(_retyped, kind))
    return dataclasses.replace(kind, dtype=_converted(kind.dtype)) if isinstance(kind, TensorType) else kind


def _converted(argument: Any) -> Any:
    if isinstance(argument, float) and torch.finfo(torch.float32).max < abs(argument) < math.inf:
        return math.copysign(torch.finfo(torch.float32).max, argument)  # a mask of the lowest float64
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _OTHER_FLOATS else argument
