"""Computing in float32, whatever the model's own float type."""

import dataclasses
import math
from typing import Any

import torch
from torch import nn

from fxq.errors import FxqError
from fxq.ir import storage, wiring
from fxq.ir.graph import Graph
from fxq.ir.types import TensorType, Type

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
            if (
                node.op == "get_attr"
                and getattr(old := storage.get(inner, node.target), "dtype", None) in _OTHER_FLOATS
            ):
                new = old.detach().float()
                storage.put(
                    inner, node.target, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                )
            if node.op != "output":
                node.meta["type"] = _retyped(node.meta["type"])
    storage.map_arguments(graph.module, _converted)
    for variable, kind in inputs:
        if kind.dtype in _OTHER_FLOATS:
            variable._node.meta["type"] = kind
            graph.insert_after(variable, "to", dtype=torch.float32)
    results = [
        graph.add_operation("to", [variable], dtype=dtype).output if variable.dtype != dtype else variable
        for variable, dtype in outputs
    ]
    graph._rewire({graph.module.graph.output_node(): ((tuple(graph._unwrap(results)),), {})})


def with_float_interface(graph: Graph, dtype: torch.dtype) -> Graph:
    """A fork of a graph that computes in float32, whose float inputs and outputs have this type."""
    if dtype not in (torch.float32, *_OTHER_FLOATS):
        raise FxqError(f"float_type is torch.float32, float16, bfloat16 or float64, not {dtype!r}.")
    graph, inputs = graph._fork(), []
    results = list(graph.outputs.values())
    for index, result in enumerate(results):
        if result.is_tensor and result.dtype.is_floating_point and result.dtype != dtype:
            if (cast := result.producer) and cast.type == "to" and cast.inputs[0].dtype == torch.float32:
                result = cast.inputs[0]
            results[index] = (
                graph.add_operation("to", [result], dtype=dtype).output if result.dtype != dtype else result
            )
    former = list(graph.outputs.values())
    graph._rewire({graph.module.graph.output_node(): ((tuple(graph._unwrap(results)),), {})})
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


def _retyped(kind: Type) -> Type:
    if isinstance(kind, tuple):
        return tuple(map(_retyped, kind))
    return dataclasses.replace(kind, dtype=_converted(kind.dtype)) if isinstance(kind, TensorType) else kind


def _converted(argument: Any) -> Any:
    if isinstance(argument, float) and torch.finfo(torch.float32).max < abs(argument) < math.inf:
        return math.copysign(torch.finfo(torch.float32).max, argument)  # a mask of the lowest float64
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _OTHER_FLOATS else argument
