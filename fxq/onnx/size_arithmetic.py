"""Rounding a scaled size as Python does, in float64.

The exporter would compute `int(height * (800 / height))` in float32, and for many heights find another number.
"""

import math
import operator
import sys
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, fx

_aten = torch.ops.aten
_DIGITS = sys.float_info.mant_dig
_ROUNDING = {
    math.ceil: _aten.ceil.default, math.floor: _aten.floor.default, math.trunc: _aten.trunc.default,
    torch.sym_int: _aten.trunc.default,
}  # fmt: skip
_ON_TENSORS = {
    operator.add: _aten.add.Tensor, operator.sub: _aten.sub.Tensor, operator.mul: _aten.mul.Tensor,
    operator.truediv: _aten.div.Tensor, torch.sym_min: _aten.minimum.default, torch.sym_max: _aten.maximum.default,
}  # fmt: skip


def _precise_size(precise: Tensor, traced: int) -> int:
    """The exporter's passes go on with the size that they know, and the file with the precise one."""
    return traced


def _cast_precise_size(precise: Any, traced: Any) -> Any:
    return opset18.Cast(precise, to=ir.DataType.INT64)


TRANSLATIONS = {_precise_size: _cast_precise_size}


def round_sizes_in_float64(graph: fx.Graph) -> None:
    """After the last trace, to which such a size would seem to depend on data."""

    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = graph.call_function(target, args, kwargs)
        node.meta["val"] = torch.empty((), dtype=torch.float64)
        return node

    def scalar(number: Any) -> fx.Node:
        return call(_aten.scalar_tensor.default, number, dtype=torch.float64)

    def widened(number: Any) -> fx.Node:
        if isinstance(number, fx.Node) and isinstance(number.meta["val"], torch.SymFloat):
            if number.target is torch.sym_float:
                return widened(number.args[0])
            if number.target in _ON_TENSORS:
                return call(_ON_TENSORS[number.target], *map(widened, number.args))
        if isinstance(number, float):  # as one constant, it would pass through float32
            fraction, exponent = math.frexp(number)
            return call(_aten.mul.Tensor, scalar(int(fraction * 2**_DIGITS)), scalar(2.0 ** (exponent - _DIGITS)))
        return scalar(number)

    for node in [node for node in graph.nodes if node.target in _ROUNDING]:
        with graph.inserting_before(node):
            precise = call(_ROUNDING[node.target], widened(node.args[0]))
            traced = graph.node_copy(node)
        node.target, node.args = _precise_size, (precise, traced)
