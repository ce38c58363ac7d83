"""Masks on integers. A grid that reached down to a mask's constant would leave no steps for the scores."""

import math

from torch import Tensor

from fxq.ir.layers import unquantized
from fxq.ir.views import Operation, Variable, passes_scale

# Far below any score, and yet an integer addition of the two keeps the score's last bit.
MASKED = -1000.0
_MASKING = ("add", "masked_fill", "where")
_CARRYING = (*_MASKING, "cat", "clamp", "expand", "maximum", "quantize", "to")


def only_softmax_reads(variable: Variable) -> bool:
    """Whether all values below `MASKED` come to the same."""

    def carries(op: Operation) -> bool:
        is_factor = op.type == "mul" and unquantized(variable).is_constant  # as in (1 - mask) * -1e9
        return is_factor or op.type in _CARRYING or passes_scale(op)

    return not variable.is_output and all(
        op.type == "softmax" or (carries(op) and all(map(only_softmax_reads, op.outputs))) for op in variable.consumers
    )


def softmax_axis(variable: Variable) -> int | None:
    """The axis of `variable` along which an integer softmax, its only reader, normalizes."""
    reader = variable.sole_consumer
    if reader and reader.type == "softmax" and reader._choice.kernel:
        return reader["dim"] % len(variable.shape) - len(variable.shape)
    if reader and reader.quantizer:
        return softmax_axis(reader.output)
    keeps_rows = reader and reader.type == "reshape" and reader.output.shape[-1:] == variable.shape[-1:]
    return -1 if reader and keeps_rows and softmax_axis(reader.output) == -1 else None


def may_be_masked(scores: Variable) -> bool:
    return scores.producer is not None and scores.producer.type in _MASKING


def telling_scores(scores: Tensor, axis: int, bits: int, *, may_be_masked: bool) -> Tensor:
    """What a grid before a softmax must cover. It ends where a whole row of scores would add up to one step."""
    peaks = scores.amax(axis, keepdim=True)
    floors = peaks - math.log(2**bits * scores.shape[axis])
    telling = scores.maximum(floors)
    # Masked scores saturate, so they need that room even if calibration has none. 16 bits can spare it anyway, and
    # Qualcomm's NPU miscomputes a softmax whose input has steps below 2 ** -18.
    if may_be_masked or bits > 8:
        telling.narrow(axis, 0, 1).copy_(floors.where(scores.narrow(axis, 0, 1) < peaks, peaks))
    return telling.where(~(peaks < MASKED / 2), 0)  # a row that is masked whole
