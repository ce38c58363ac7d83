"""Rotating a transformer's residual stream (Ashkboos et al., "QuaRot", NeurIPS 2024).

RMSNorm gives the same for any rotation of its input. So the layers that write the stream can turn it, and those that
read it can turn it back, at no cost when run. Each weight then is a mix of many, with no outliers to widen its block.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import DynamicQuantizer
from fxq.passes.channels import is_private
from fxq.passes.protocol import Pass, Samples
from fxq.passes.transforms import ChannelTransform, apply_transform, must_fold


@dataclass
class _Stream:
    """Each reader has the weight of the norm before it, if there is one."""

    writers: list[Layer] = field(default_factory=list)
    readers: dict[Layer, Variable | None] = field(default_factory=dict)


class Rotation(Pass):
    name = "rotation"
    # By itself it harms: it spreads the rounding error onto the largest inputs, from which GPTQ then takes it.
    _changes_floats, _credit = True, math.inf

    def apply(self, graph: Graph, samples: Samples) -> bool:
        table = next((layer for layer in all_layers(graph) if layer.kind == "embedding"), None)
        if table is None or (stream := _stream_from(table.op.output)) is None:
            return False
        if must_fold(graph) and any(reader.weight == table.weight for reader in stream.readers):
            return False  # a tied head would need a matrix before it
        turn = random_rotation(table.weight.shape[1], graph.device)
        norms = {reader: norm for reader, norm in stream.readers.items() if norm}
        writers = [layer.op for layer in stream.writers]
        apply_transform(ChannelTransform(writers, list(stream.readers), rotation=turn, norms=norms), {})
        return True


def random_rotation(width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Of each row. The Kronecker product of two small random ones mixes all channels, at a fraction of the work."""
    first = max(size for size in range(1, math.isqrt(width) + 1) if not width % size)
    random = torch.Generator().manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(size, size, generator=random))[0].to(device) for size in (first, width // first)
    )

    def turn(rows: Tensor) -> Tensor:
        return (left @ (rows.detach().reshape(len(rows), first, -1) @ right)).flatten(1)

    return turn


def _stream_from(start: Variable) -> _Stream | None:
    """None if anything else reads or writes these values, or a weight has other users."""
    stream, seen = _Stream(), dict[Variable, Variable | None]()
    waiting: list[tuple[Variable, Variable | None]] = [(start, None)]
    while waiting:
        variable, norm = waiting.pop()
        if variable in seen:
            if seen[variable] != norm:
                return None
            continue
        seen[variable], source = norm, variable.producer
        if variable.is_output or source is None:
            return None
        if (layers := layers_of(source)) and layers[0].kind in ("embedding", "linear") and norm is None:
            stream.writers += layers
        elif carried := _carried(source):
            waiting += [(one, norm) for one in carried]
        elif source.type != "zeros_like" and _norm_weight(source) != (norm or source):
            return None
        for op in variable.consumers:
            if (layers := layers_of(op)) and layers[0].kind == "linear" and op.inputs.count(variable) == 1:
                stream.readers[layers[0]] = norm
            elif variable in _carried(op):
                waiting.append((op.output, norm))
            elif (weight := _norm_weight(op)) and norm is None:
                waiting.append((op.output, weight))
            elif not (op.type in ("sym_size", "zeros_like") or (norm is None and _is_mean_square(op))):
                return None
    return stream if _are_free(stream) else None


def _carried(op: Operation) -> list[Variable]:
    """The inputs whose rotation becomes that of the output."""
    if len(op.outputs) != 1 or not (op.inputs and op.output.is_tensor and op.output.shape):
        return []
    rank, wide = (
        len(op.inputs[0].shape),
        [source for source in op.inputs if source.is_tensor and source.shape[-1:] == op.output.shape[-1:]],
    )
    if any(source.is_constant for source in wide):
        return []
    moves_rows = op.type in ("slice", "select", "index_select") and op["dim"] % rank != rank - 1
    if moves_rows or op.type in ("reshape", "to") or isinstance(op.quantizer, DynamicQuantizer):
        return wide[:1]
    if op.type == "add" or (op.type == "index_put" and len(op["indices"]) < rank):
        floats = [source for source in op.inputs if source.is_tensor and source.dtype.is_floating_point]
        return wide if len(wide) == 2 and floats == wide else []
    return wide if op.type in ("mul", "div") and len(wide) == 1 and (op.type == "mul" or wide == op.inputs[:1]) else []


def _norm_weight(op: Operation) -> Variable | None:
    if op.type == "rms_norm":
        weight = op["weight"]
    else:
        weight = next((source for source in op.inputs if source.is_parameter), None) if op.type == "mul" else None
    return (
        weight
        if weight and weight.is_parameter and weight.shape == op.output.shape[-1:] and weight.sole_consumer
        else None
    )


def _is_mean_square(op: Operation) -> bool:
    mean = op.output.sole_consumer if op.type == "pow" and op.attrs.get("exponent") == 2 else None
    return mean is not None and mean.type == "mean" and mean.attrs.get("dim") in ([-1], [len(op.output.shape) - 1])


def _are_free(stream: _Stream) -> bool:
    layers = [*stream.writers, *stream.readers]
    tables = {layer.weight for layer in stream.writers if layer.kind == "embedding"}
    users = {user for table in tables for op in table.consumers for user in (op.children if op.quantizer else [op])}
    tied_inputs = [layer.input for layer in stream.readers if layer.weight in tables]
    return (
        all(layer.weight.is_parameter if layer.weight in tables else is_private(layer) for layer in layers)
        and users <= {layer.op for layer in layers}
        and all(source.sole_consumer for source in tied_inputs)
        and not any(layer.kind == "linear" and layer.weight in tables for layer in stream.writers)
    )
