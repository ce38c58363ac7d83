"""Operators as the partitioner takes them. What it does not take runs on ExecuTorch's portable kernels, and slowly."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxq.backends.executorch.kernels import is_global_pool
from fxq.ir.attention import attention
from fxq.ir.views import Operation, Variable

_aten = torch.ops.aten
_WIDEST_BORDER = 4
# For a border of n values, the positions that it repeats before the tensor and after it.
_BORDERS: dict[str, Callable[[int], tuple[Sequence[int], Sequence[int]]]] = {
    "reflect": lambda n: (range(n, 0, -1), range(-2, -2 - n, -1)),
    "replicate": lambda n: ([0] * n, [-1] * n),
    "circular": lambda n: (range(-n, 0), range(n)),
}


class Builder(Protocol):
    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node: ...
    def constant(self, value: Tensor) -> fx.Node: ...
    def read(self, variable: Variable) -> fx.Node: ...
    def on_scale_of(self, source: Variable, values: fx.Node) -> fx.Node: ...


def spelled(builder: Builder, op: Operation) -> fx.Node | None:
    """None where it is best as it is."""
    is_float = all(value.is_tensor and value.dtype == torch.float32 for value in (*op.inputs[:1], *op.outputs))
    return spelling(builder, op) if is_float and (spelling := _SPELLINGS.get(op.type)) else None


def _operand(builder: Builder, op: Operation, value: Variable | float) -> fx.Node:
    """A constant gets as many axes as the result, or an image would leave channels-last order to meet it."""
    if isinstance(value, Variable) and not (value.is_parameter and value.dtype == torch.float32):
        return builder.read(value)
    tensor = value.value if isinstance(value, Variable) else torch.tensor(float(value))
    return builder.constant(tensor[(None,) * (len(op.output.shape) - tensor.dim())])


def _arithmetic(builder: Builder, op: Operation) -> fx.Node | None:
    if op.attrs.get("alpha", 1) != 1 or op.attrs.get("rounding_mode") or not all(v.is_tensor for v in op.inputs):
        return None
    return builder.call(getattr(torch, op.type), *(_operand(builder, op, op[name]) for name in ("self", "other")))


def _clamp(builder: Builder, op: Operation) -> fx.Node | None:
    if not all(value.is_tensor for value in op.inputs):
        return None
    x, low, high = builder.read(op["self"]), op["min"], op["max"]
    if len(op.inputs) == 1 and None not in (low, high) and low < high:
        return builder.call(F.hardtanh, x, float(low), float(high))  # which a layer fuses
    for function, bound in ((torch.maximum, low), (torch.minimum, high)):
        x = x if bound is None else builder.call(function, x, _operand(builder, op, bound))
    return x


def _hard_sigmoid(builder: Builder, op: Operation) -> fx.Node:
    scaled = builder.call(torch.mul, builder.read(op["self"]), _operand(builder, op, 1 / 6))
    return builder.call(F.hardtanh, builder.call(torch.add, scaled, _operand(builder, op, 0.5)), 0.0, 1.0)


def _global_pool(builder: Builder, op: Operation) -> fx.Node | None:
    if not is_global_pool(op):
        return None
    pooled = builder.call(torch.mean, builder.read(op["self"]), [2, 3], True)
    return pooled if len(op.output.shape) == 4 else builder.call(_reshaped, pooled, _aten.flatten.using_ints, [1], {})


def is_plain_pool(op: Operation) -> bool:
    return len(op.inputs) == 1 and not op["ceil_mode"] and op["divisor_override"] is None


def _average_pool(builder: Builder, op: Operation) -> fx.Node | None:
    """The delegate never counts the border, so that becomes part of the image."""
    if not (is_plain_pool(op) and op["count_include_pad"] and any(op["padding"])):
        return None
    rows, columns = op["padding"][0], op["padding"][-1]
    padded = builder.call(F.pad, builder.read(op["self"]), [columns, columns, rows, rows])
    padded = builder.on_scale_of(op["self"], padded)  # it pads the codes of a quantized image, and must write codes
    return builder.call(F.avg_pool2d, padded, op["kernel_size"], op["stride"] or op["kernel_size"])


def _max_pool1d(builder: Builder, op: Operation) -> fx.Node:
    taps, stride, padding, dilation = (op[name] for name in ("kernel_size", "stride", "padding", "dilation"))
    settings = [1, *taps], [1, *(stride or taps)], [0, *padding], [1, *dilation], op["ceil_mode"]
    image = builder.call(as_image, builder.read(op["self"]))
    return builder.call(as_sequence, builder.call(torch.max_pool2d, image, *settings))


def _pad(builder: Builder, op: Operation) -> fx.Node | None:
    """As slices, where it would otherwise look up every value by its index."""
    if op["mode"] not in _BORDERS or len(op.inputs) > 1 or not all(0 <= n <= _WIDEST_BORDER for n in op["pad"]):
        return None
    x, border = builder.call(torch.clone, builder.read(op["self"])), _BORDERS[op["mode"]]  # a DQ has one reader
    for index, (before, after) in enumerate(zip(op["pad"][::2], op["pad"][1::2], strict=True), 1):
        axis, sides = len(op.output.shape) - index, (border(before)[0], border(after)[1])
        first, last = ([builder.call(torch.narrow, x, axis, at, 1) for at in side] for side in sides)
        x = builder.call(torch.cat, [*first, x, *last], axis) if before or after else x
    return x


def _permute(builder: Builder, op: Operation) -> fx.Node:
    """A copy, since ExecuTorch would take the strides of a view for a layout that later operators must keep."""
    order = list(range(len(op.output.shape))) if op.type == "transpose" else op["dims"]
    if op.type == "transpose" and order:
        order[op["dim0"]], order[op["dim1"]] = order[op["dim1"]], order[op["dim0"]]
    return builder.call(_aten.permute_copy.default, builder.read(op["self"]), [axis % len(order) for axis in order])


def _reshape(builder: Builder, op: Operation) -> fx.Node:
    (x, *args), kwargs = op._call(builder.read)
    return builder.call(_reshaped, x, op._operator, args, kwargs)


def _attention(builder: Builder, op: Operation) -> fx.Node:
    args, kwargs = op._call(builder.read)
    return builder.call(attention, *args, **kwargs)


def _softmax(builder: Builder, op: Operation) -> fx.Node | None:
    """On an image, the delegate would normalize the axis that is last in memory: its channels."""
    is_along_rows = len(op.output.shape) == 4 and op["dim"] % 4 == 3
    return builder.call(_softmax_of_rows, builder.read(op["self"])) if is_along_rows else None


# These are traced, and so see which sizes are dynamic.


def _view(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """The delegate takes one dynamic size, if it is left to be inferred."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return x.reshape(sizes if sizes.count(-1) <= 1 and 0 not in sizes else shape)


def as_image(sequence: Tensor) -> Tensor:
    """One of a single row."""
    return _view(sequence, [*sequence.shape[:-1], 1, sequence.shape[-1]])


def as_sequence(image: Tensor) -> Tensor:
    return _view(image, [*image.shape[:-2], image.shape[-1]])


def _reshaped(x: Tensor, operator: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return _view(x, operator(x, *args, **kwargs).shape)


def _softmax_of_rows(x: Tensor) -> Tensor:
    return _view(_view(x, [math.prod(x.shape[:-1]), x.shape[-1]]).softmax(-1), x.shape)


_SPELLINGS: dict[str, Callable[[Builder, Operation], fx.Node | None]] = {
    **dict.fromkeys(("add", "div", "maximum", "minimum", "mul", "sub"), _arithmetic),
    **dict.fromkeys(("flatten", "reshape", "squeeze", "unflatten", "unsqueeze"), _reshape),
    **dict.fromkeys(("adaptive_avg_pool2d", "mean"), _global_pool),
    **dict.fromkeys(("permute", "transpose"), _permute),
    "avg_pool2d": _average_pool,
    "clamp": _clamp,
    "hardsigmoid": _hard_sigmoid,
    "max_pool1d": _max_pool1d,
    "pad": _pad,
    "scaled_dot_product_attention": _attention,
    "softmax": _softmax,
}
