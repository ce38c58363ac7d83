"""Finding RMSNorm where a model spells it out."""

import torch

from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call

_SQUARE = Pattern("pow", "x", where=lambda op: op.attrs.get("exponent") == 2)
_MEAN = Pattern(
    "mean", _SQUARE, where=lambda op: op.attrs.get("keepdim") and op["dim"] in ([-1], [len(op.output.shape) - 1])
)
_SUM = Pattern("add", _MEAN, name="sum", where=lambda op: len(op.inputs) == 1 and op["alpha"] == 1)
_ROOT = Pattern(("rsqrt", "pow"), _SUM, where=lambda op: op.type == "rsqrt" or op.attrs.get("exponent") == -0.5)


def _fuse(op: Operation, x: Variable, sum: Operation) -> Variable:
    return call("fxq.fused_rms_norm", x, torch.ones(x.shape[-1]), float(sum["other"]))


def _weight(op: Operation, norm: Operation) -> Variable:
    return op["other"] if op["self"] == norm.output else op["self"]


def _check_weight(op: Operation, norm: Operation) -> str | None:
    weight = _weight(op, norm)
    is_vector = isinstance(weight, Variable) and weight.is_constant and weight.shape == norm["weight"].shape
    return None if is_vector and norm.output.sole_consumer else "it is not the norm's own weight"


def _absorb_weight(op: Operation, norm: Operation) -> Variable:
    norm.set_input("weight", call("mul", norm["weight"], _weight(op, norm)))
    return norm.output


RULES = (
    Rule("rms_norm", Pattern("mul", "x", _ROOT, name="op", either_order=True), _fuse),
    Rule(
        "rms_norm",
        Pattern("mul", Pattern("fxq.fused_rms_norm", name="norm"), name="op", either_order=True),
        _absorb_weight,
        _check_weight,
    ),
)
