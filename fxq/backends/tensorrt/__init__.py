"""NVIDIA's TensorRT. It takes no zero points and no integer bias, and finds the output's scale by itself.

All here follows its documentation. None of it has run on TensorRT.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.elements import FLOAT8
from fxq.numerics.formats import Format
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.chip import Chip
from fxq.onnx.kernels import LayerKernel
from fxq.onnx.sessions import EditedSession, Session, round_to_float16
from fxq.planning.attention import IN_PARTS
from fxq.planning.backend import Schemes
from fxq.planning.kernels import Kernel, Match
from fxq.planning.schemes import Scheme
from fxq.rewrite.pattern import Pattern, Rule

_MOST_FLOAT8_TAPS, _FEWEST_FLOAT8_CHANNELS = 32, 16
_INT8_HEADS, _LONGEST_INT8_SEQUENCE = (16, 32, 64), 512
_FLOAT8_HEADS = range(32, 257, 16)
_POINTWISE = ("add", "div", "masked_fill", "mul", "where")  # what it fuses between the first product and the softmax


def _is_fused(query: Variable, values: Variable, format: Format) -> bool:
    """Whether there is one kernel for attention of these sizes. Without it, quantized products are slower."""
    if len(query.shape) != 4 or query.shape[-1] != values.shape[-1] or None in (*query.shape, *values.shape):
        return False
    if format.element in FLOAT8:
        return query.shape[-1] in _FLOAT8_HEADS
    return query.shape[-1] in _INT8_HEADS and max(query.shape[-2], values.shape[-2]) <= _LONGEST_INT8_SEQUENCE


def _products(first: Operation) -> tuple[Operation, Operation] | None:
    """The two of the attention that starts at `first`."""
    op = first.output.sole_consumer if first.type == "matmul" and not layers_of(first) else None
    while op and op.type in _POINTWISE:
        op = op.output.sole_consumer
    if not (op and op.type == "softmax" and op["dim"] in (-1, 3)):
        return None
    weights = site.output if (site := op.output.sole_consumer) and site.quantizer else op.output
    second = weights.sole_consumer
    is_product = second and second.type == "matmul" and second.inputs[0] == weights and not layers_of(second)
    return (first, second) if second and is_product else None


def _attention_of(product: Operation) -> tuple[Operation, Operation] | None:
    def by_product(graph: object) -> dict[Operation, tuple[Operation, Operation]]:
        pairs = filter(None, map(_products, product.graph.operations.values()))
        return {op: pair for pair in pairs for op in pair}

    return product.graph._derived(_attention_of, by_product).get(product)


class _AttentionProduct(LayerKernel):
    def _suits(self, match: Match, format: Format) -> bool:
        pair = _attention_of(match.root)
        return pair is not None and self._takes(format) and _is_fused(pair[0].inputs[0], pair[1].inputs[1], format)


class TensorRt(OnnxBackend):
    is_strongly_typed = True

    def built_in_kernels(self) -> list[Kernel]:
        pattern = Pattern("matmul", where=_attention_of)
        fused = _AttentionProduct("fused attention", pattern, output="float", quantizes_inputs=True, takes_float8=True)
        return [fused, *super().built_in_kernels()]

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        def check(op: Operation) -> str | None:
            format = scheme.activations if (scheme := schemes[op]) else None
            return None if format and _is_fused(op["query"], op["value"], format) else "it would stay float"

        return [replace(IN_PARTS, check=check)]

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        if isinstance(fitted := super()._fit(layer, scheme), str):
            return fitted
        if fitted.weights.element in FLOAT8 and layer.kind in ("conv", "conv_transpose"):
            channels, taps = layer.weight.shape[:2], math.prod(layer.weight.shape[2:])
            if layer.groups > 1 or taps > _MOST_FLOAT8_TAPS or min(channels) < _FEWEST_FLOAT8_CHANNELS:
                return "FP8 has no fast kernel for groups, large filters or few channels"
        # Its parser refuses 4 bits where the last axis, which is the outputs', has an odd size.
        if fitted.weights.bits == 4 and layer.channels % 2:
            return replace(fitted, weights=replace(fitted.weights, bits=8, granularity="channel"))
        return fitted

    def _session(self, path: Path) -> Session:
        return EditedSession(path, round_to_float16)


_TARGET = Chip(
    "tensorrt",
    schemes=["w8a8", "fp8", "w4"],
    activations=Format(symmetric=True),
    blocked_weights=Format(symmetric=True, granularity=64),
    ragged_blocks=False,
    bias_bits=None,
    layers=["conv", "conv_transpose", "linear", "matmul"],
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    quantizes_skips=True,
    runtime="tensorrt",
)
BACKENDS = [TensorRt(_TARGET)]
