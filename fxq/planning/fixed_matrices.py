"""Matrices that are part of a formula, not layers: a filter bank before a logarithm, or rotary rates before a sine.

A logarithm magnifies the error of quiet values, and an angle is wrong by its whole absolute error.
"""

from torch import nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation, passes_scale

FIXED_MATRIX = "a fixed matrix before log, sin or cos"

_SENSITIVE = frozenset({"log", "log10", "log1p", "log2", "sin", "cos", "polar"})
_ON_THE_WAY = frozenset({
    "abs", "add", "cat", "clamp", "div", "expand", "maximum", "mul", "neg", "pow", "relu", "repeat",
    "repeat_interleave", "sqrt", "square", "stack", "sub", "sum", "to",
})  # fmt: skip
_LAYER_MODULES = ("torch.nn.modules.linear.Linear", *(f"torch.nn.modules.conv.Conv{n}d" for n in (1, 2, 3)))


def fixed_matrices(graph: Graph) -> set[Operation]:
    is_partly_frozen = any(parameter.requires_grad for parameter in graph.parameters())
    found, feeding = set[Operation](), set[Operation]()
    for op in reversed(list(graph.operations.values())):
        layers = [layer for layer in layers_of(op) if layer.kind not in ("embedding", "recurrent")]
        if op in feeding and layers and _is_fixed(layers[0], is_partly_frozen):
            found.add(op)
        if op.type in _SENSITIVE or op in found or (op in feeding and (op.type in _ON_THE_WAY or passes_scale(op))):
            feeding.update(op.parents)
    return found


def _is_fixed(layer: Layer, is_partly_frozen: bool) -> bool:
    """A buffer, or a frozen parameter. Where all are frozen, those of ordinary layers were trained all the same."""
    if not layer.weight.is_parameter or not isinstance(weight := layer.weight.value, nn.Parameter):
        return layer.weight.is_parameter
    is_ordinary = any(cls in _LAYER_MODULES for cls in layer.op.graph._module_types.get(layer.op.module, ()))
    return not weight.requires_grad and (is_partly_frozen or not is_ordinary)
