"""The time that operations take inside XNNPACK's delegate, and outside it."""

import re

from fxq.backends.executorch.kernels import is_global_pool
from fxq.ir.operators import CLAMPS, RECURRENT
from fxq.ir.views import Operation
from fxq.planning.costs import Costs, Work

_DELEGATED = frozenset({
    *CLAMPS, *RECURRENT, "abs", "add", "avg_pool2d", "cat", "ceil", "conv1d", "conv2d", "conv_transpose1d",
    "conv_transpose2d", "cos", "div", "exp", "floor", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "linear", "log",
    "matmul", "max_pool1d", "max_pool2d", "maximum", "minimum", "mul", "neg", "permute", "prelu", "rsqrt",
    "scaled_dot_product_attention", "sigmoid", "silu", "sin", "sqrt", "sub", "tanh", "transpose", "upsample_bilinear2d",
})  # fmt: skip
# One routine does all these products, and portable kernels but the norms are plain loops.
_MATRIX = re.compile("dense|linear|pixels|pointwise|(?<!narrow )grouped")
_ALIKE = {f"portable {kind} values": "portable values" for kind in ("clamp", "copy", "curve", "lookup", "pool")}


class XnnpackCosts(Costs):
    def work(self, op: Operation, mode: str, share: float) -> Work:
        work = super().work(op, mode if _is_delegated(op) else "portable", share)
        return Work({_ALIKE.get(term) or _MATRIX.sub("matrix", term): amount for term, amount in work.items()})


def _is_delegated(op: Operation) -> bool:
    if op.type == "pad":
        return op["mode"] == "constant"
    if op.type == "softmax":
        return op["dim"] in (-1, len(op.output.shape) - 1)
    return op.type in _DELEGATED or is_global_pool(op)
