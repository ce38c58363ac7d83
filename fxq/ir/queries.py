"""Questions about one operation that several packages ask."""

import math

from fxq.ir.operators import CLAMPS
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import ActivationQuantizer


def clamp_bounds(op: Operation) -> tuple[float, float] | None:
    """The tightest bounds that a `relu` or `clamp` sets on any element, if they are constant."""
    low, high = (0, None) if op.type == "relu" else (op["min"], op["max"])
    if any(isinstance(bound, Variable) and not bound.is_constant for bound in (low, high)):
        return None
    return (
        -math.inf if low is None else float(low.value.max()) if isinstance(low, Variable) else low,
        math.inf if high is None else float(high.value.min()) if isinstance(high, Variable) else high,
    )


def changes_no_code(op: Operation) -> bool:
    """Whether `op` is a clamp that the range of the quantizer after it implies."""
    node = op.output.sole_consumer if op.type in CLAMPS else None
    if not (node and isinstance(quantizer := node.quantizer, ActivationQuantizer) and (bounds := clamp_bounds(op))):
        return False
    low, high = (bound / float(quantizer.scale) + float(quantizer.zero_point) for bound in bounds)
    covers_range = low < quantizer.format.lowest + 0.5 and high > quantizer.format.highest - 0.5
    return covers_range and op.output.shape == op.inputs[0].shape


def locate(op: Operation) -> str:
    """Where the user finds `op`, for messages."""
    return f"{op.module or 'the model'} ({op.type}{f' at {op.source}' if op.source else ''})"


def computes_floats(op: Operation) -> bool:
    return any(value.is_tensor and value.dtype.is_floating_point for value in (*op.inputs, *op.outputs))
