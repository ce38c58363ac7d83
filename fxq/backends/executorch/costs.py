"""The time that operations take inside XNNPACK's delegate and outside it, and the bytes that weights take."""

import functools
import re

from fxq.backends.executorch.kernels import is_global_pool
from fxq.backends.executorch.spellings import is_plain_pool
from fxq.ir.layers import Layer
from fxq.ir.operators import CLAMPS, RECURRENT
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.planning.costs import Costs, Work
from fxq.planning.schemes import WEIGHTS
from fxq.planning.sizes import Sizes

_DELEGATED = frozenset({
    *CLAMPS, *RECURRENT, "abs", "add", "cat", "ceil", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "cos",
    "div", "exp", "floor", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "linear", "log", "matmul", "max_pool1d",
    "max_pool2d", "maximum", "minimum", "mul", "neg", "pad", "permute", "prelu", "rsqrt",
    "scaled_dot_product_attention", "sigmoid", "silu", "sin", "sqrt", "sub", "tanh", "transpose", "upsample_bilinear2d",
})  # fmt: skip
# The kinds of work that one routine does, and that so have one rate.
_ALIKE = {
    r"dense|linear|pixels|pointwise|(?<!narrow )grouped": "matrix",
    r"packed (.*) products": r"integer \1 products",
    r"\w+ (wide depthwise|copy)": r"\1",
    r"portable .*": "portable values",
}


class XnnpackCosts(Costs):
    def work(self, op: Operation, mode: str, share: float) -> Work:
        work = Work()
        for term, amount in super().work(op, mode if is_delegated(op) else "portable", share).items():
            work[_merged(term)] += amount
        return work


class PteSizes(Sizes):
    def weight(self, layer: Layer, format: Format) -> float:
        """The delegate has its own copy of a table that is tied to a layer."""
        tables = [] if layer.kind == "embedding" else [other for other in layer.tied if other.kind == "embedding"]
        return super().weight(layer, format) + sum(self.weight(table, WEIGHTS) for table in tables[:1])


def is_delegated(op: Operation) -> bool:
    if op.type == "avg_pool2d":
        return is_plain_pool(op)
    if op.type == "softmax":
        return op["dim"] in (-1, len(op.output.shape) - 1)
    return op.type in _DELEGATED or is_global_pool(op)


@functools.cache
def _merged(term: str) -> str:
    for kinds, name in _ALIKE.items():
        term = re.sub(kinds, name, term)
    return term
