"""One canonical form for each thing that PyTorch can say in several ways."""

from collections.abc import Callable
from typing import Any

import torch

from fxq.ir.operators import CONVOLUTIONS
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call

_PAD_MODES = {
    f"{kind}_pad{n}d": mode
    for kind, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for n in (1, 2, 3)
}
_RESIZES = [
    f"upsample_{kind}"
    for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
]


def _form(
    name: str, types: Any, rewrite: Callable[[Operation], Variable], where: Callable[[Operation], object] | None = None
) -> Rule:
    return Rule(name, Pattern(types, name="op", where=where), rewrite)


def _overload(op: Operation) -> str:
    return str(op._operator).rpartition(".")[2]


def _cast(op: Operation) -> Variable:
    return call("to", op["self"], dtype=op.output.dtype)


def _has_number_bounds(op: Operation) -> bool:
    return len(op.inputs) == 1


def _clamp(op: Operation) -> Variable:
    bounds = (op.attrs.get(name, op.attrs.get(f"{name}_val")) for name in ("min", "max"))
    low, high = (0, 6) if op.type == "relu6" else bounds
    return call("clamp", op["self"], min=low, max=high)


def _is_relu(op: Operation) -> bool:
    return (op["min"], op["max"]) == (0, None) and op["self"].dtype.is_floating_point


def _is_plain_narrow(op: Operation) -> bool:
    return len(op.inputs) == 1 and op["start"] >= 0


def _narrow(op: Operation) -> Variable:
    return call("slice", op["self"], op["dim"], op["start"], op["start"] + op["length"])


def _pad(op: Operation) -> Variable:
    if op.type == "constant_pad_nd":
        return call("pad", op["self"], op["pad"], "constant", float(op["value"]))
    return call("pad", op["self"], op["padding"], _PAD_MODES[op.type])


def _is_resize_by_size(op: Operation) -> bool:
    return _overload(op) == "default" and all(op[name] is None for name in op.attrs if name.startswith("scales"))


def _resize(op: Operation) -> Variable:
    kept = {name: value for name, value in op.attrs.items() if not name.startswith("scales")}
    return call(op.type, op["self"], **kept, scale_factors=None)


def _convolution(op: Operation) -> Variable:
    names = ["stride", "padding", "dilation", "groups", *(["output_padding"] if op["transposed"] else [])]
    type = f"conv{'_transpose' if op['transposed'] else ''}{len(op['weight'].shape) - 2}d"
    return call(type, op["input"], op["weight"], op["bias"], **{name: op[name] for name in names})


def _numeric_padding(op: Operation) -> Variable:
    kernel, x = op["weight"].shape[2:], op["input"]
    dilation = op["dilation"] * (len(kernel) // len(op["dilation"]))
    totals = [0 if op["padding"] == "valid" else step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
    if any(total % 2 for total in totals):  # the odd row or column goes at the end
        x = call("pad", x, [amount for total in reversed(totals) for amount in (0, total % 2)])
    return call(
        op.type, x, op["weight"], op["bias"], op["stride"], [total // 2 for total in totals], dilation, op["groups"]
    )


def _addmm(op: Operation) -> Variable:
    product = call("matmul", op["mat1"], op["mat2"] if op["alpha"] == 1 else call("mul", op["mat2"], op["alpha"]))
    return call("add", product, op["self"], alpha=op["beta"]) if op["beta"] else product


def _has_matrix_weight(op: Operation) -> bool:
    weight = op.inputs[-1]
    return weight.is_constant and len(weight.shape) == 2 and weight.dtype.is_floating_point


def _batch_norm(op: Operation) -> Variable:
    tensors = (op[name] for name in ("input", "weight", "bias", "running_mean", "running_var"))
    return call("batch_norm", *tensors, False, op["momentum"], op["eps"], torch.backends.cudnn.enabled)


RULES = (
    _form("cast", ("to", "_to_copy", "type_as"), _cast, lambda op: op.type != "to" or _overload(op) != "dtype"),
    _form("clip", ("hardtanh", "relu6", "clip", "clamp_min", "clamp_max"), _clamp, _has_number_bounds),
    _form("clip", "clamp", lambda op: call("relu", op["self"]), _is_relu),
    _form("slice", "narrow", _narrow, _is_plain_narrow),
    _form("pad", ("constant_pad_nd", *_PAD_MODES), _pad),
    _form("resize", _RESIZES, _resize, _is_resize_by_size),
    _form(
        "reshape",
        ("view", "_unsafe_view"),
        lambda op: call("reshape", op["self"], op["size"]),
        lambda op: "size" in op.attrs,
    ),
    _form("reshape", "view_as", lambda op: call("reshape_as", *op.inputs)),
    _form("convolution", "convolution", _convolution),
    _form("convolution", CONVOLUTIONS, _numeric_padding, lambda op: isinstance(op["padding"], str)),
    _form("linear", ("mm", "bmm"), lambda op: call("matmul", *op.inputs)),
    _form("linear", "addmm", _addmm, _has_matrix_weight),
    _form("linear", "matmul", lambda op: call("linear", op["self"], call("t", op["other"])), _has_matrix_weight),
    _form(
        "batch_norm",
        "_native_batch_norm_legit_no_training",
        _batch_norm,
        lambda op: not any(v._is_read for v in op.outputs[1:]),
    ),
)
