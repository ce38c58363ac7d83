"""Spellings that XNNPACK runs faster."""

from fxq.ir.views import Operation
from fxq.rewrite.pattern import Pattern, Rule


def _margins(pad: Operation, convolution: Operation) -> list[int] | None:
    """For each spatial axis, if the pad adds zeros there alone, and as many at both ends."""
    amounts, axes = list(pad["pad"]), len(convolution["weight"].shape) - 2
    if pad["mode"] != "constant" or pad["value"] or len(pad.inputs) > 1 or len(amounts) > 2 * axes:
        return None
    margins = amounts[::2]
    if margins != amounts[1::2] or min(margins) < 0:
        return None
    return [*[0] * (axes - len(margins)), *reversed(margins)]


def _check(op: Operation, pad: Operation) -> str | None:
    fits = pad.output.sole_consumer and not isinstance(op["padding"], str) and _margins(pad, op)
    return None if fits else "it is not the zero padding that a convolution has"


def _absorb(op: Operation, pad: Operation) -> None:
    margins = _margins(pad, op) or []
    padding = op["padding"] * (len(margins) // len(op["padding"]))
    op._set_arguments({"input": pad["self"], "padding": [sum(pair) for pair in zip(padding, margins, strict=True)]})
    op.graph._erase_unused([pad])


# The delegate would copy the whole tensor for the pad.
RULES = [Rule("padding", Pattern(("conv1d", "conv2d"), Pattern("pad", name="pad"), name="op"), _absorb, _check)]
