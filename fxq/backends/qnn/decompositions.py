"""Operators that the NPU has no integer kernel for, spelled in those that it has."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from fxq.backends.qnn.kernels import COPYING, FIXED_RANGES
from fxq.ir.operators import CLAMPS
from fxq.ir.queries import clamp_bounds
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.planning.attention import IN_PARTS
from fxq.planning.masks import MASKED
from fxq.rewrite.pattern import Pattern, Rule, call

_BINARY = ("add", "sub", "mul", "div", "eq", "ge", "gt", "le", "lt", "ne")


def _tensor(number: Any) -> Any:
    """A kernel reads its constants as quantized tensors."""
    if isinstance(number, Variable):
        return number if number.is_tensor else call("scalar_tensor", number, device=number.graph.device)
    return torch.tensor(float(number))


def _is_number(operand: Any) -> bool:
    return not (isinstance(operand, Variable) and operand.is_tensor)


def _floats(operand: Any) -> Any:
    operand = _tensor(operand)
    return operand if operand.dtype == torch.float32 else call("to", operand, dtype=torch.float32)


def _is_mixed(op: Operation) -> bool:
    """Whether an operand is a number, or a tensor of another type."""
    if op.attrs.get("alpha", 1) != 1 or op.attrs.get("rounding_mode"):
        return False
    return any(_is_number(value) or value.dtype != torch.float32 for value in (op["self"], op["other"]))


def _on_float_tensors(op: Operation) -> Variable:
    type, other = op.type, op["other"]
    if type == "div" and isinstance(other, int | float) and other:
        type, other = "mul", 1 / other
    condition = [op["condition"]] if type == "where" else []
    return op.graph.add_operation(type, [*condition, _floats(op["self"]), _floats(other)]).output


def _power(op: Operation) -> Variable:
    x = result = op["self"]
    for _ in range(int(op["exponent"]) - 1):
        result = call("mul", result, x)
    return result


def _inverse(x: Variable) -> Variable:
    """The provider's own Reciprocal puts the 1 on its input's grid, which may end below that."""
    return x.graph.add_operation("div", [torch.tensor(1.0), x]).output


def _length(op: Operation) -> Variable:
    """The provider would fuse ReduceL2 and a division into a kernel that does not compile at 16 bits."""
    return call("sqrt", call("sum", call("mul", op["self"], op["self"]), op["dim"], op["keepdim"]))


def _prelu(op: Operation) -> Variable:
    x, slopes = op["self"], op["weight"].value
    if slopes.numel() == 1:
        return call("leaky_relu", x, float(slopes))
    slopes = slopes.view(-1, *[1] * (len(x.shape) - 2))
    return call("add", call("relu", x), call("mul", call("clamp", x, max=0.0), slopes))


def _is_lone_clamp(op: Operation) -> bool:
    """Whether no kernel before it applies it. The provider's own Clip then drops a bound, or does not compile."""
    if len(op.inputs) > 1 or (bounds := clamp_bounds(op)) is None:
        return False
    writer = op["self"].producer if op["self"].sole_consumer else None
    is_fusing = writer and not passes_scale(writer) and writer.type not in (*CLAMPS, *COPYING, *FIXED_RANGES)
    return not (is_fusing and bounds[0] <= 0 < bounds[1])


def _between_bounds(op: Operation) -> Variable:
    x = op["self"]
    for type, bound in (("maximum", op["min"]), ("minimum", op["max"])):
        x = x if bound is None else call(type, x, _tensor(bound))
    return x


def _affine_norm(op: Operation) -> Variable:
    shape = op["normalized_shape"]
    weight, bias = op["weight"] or torch.ones(shape), op["bias"] or torch.zeros(shape)
    return call("layer_norm", op["input"], shape, weight, bias, op["eps"])


def _stacked(op: Operation) -> Variable:
    return op.graph.add_operation(
        "cat", [[call("unsqueeze", value, op["dim"]) for value in op.inputs], op["dim"]]
    ).output


def _is_list_of_positions(index: Variable) -> bool:
    return len(index.shape) == 1 and index.dtype == torch.int64


def _selected(op: Operation) -> Variable:
    x, positions = op.inputs
    axis = next(axis for axis, index in enumerate(op["indices"]) if index is not None)
    return call("index_select", x, axis, call("remainder", positions, call("sym_size", x, axis)))


def _are_short(roll: Operation) -> bool:
    return all(
        0 < abs(shift) < roll["self"].shape[axis] for shift, axis in zip(roll["shifts"], roll["dims"], strict=True)
    )


def _rolled(op: Operation) -> Variable:
    x = op["self"]
    for shift, axis in zip(op["shifts"], op["dims"], strict=True):
        x = op.graph.add_operation(
            "cat", [[call("slice", x, axis, -shift), call("slice", x, axis, 0, -shift)], axis]
        ).output
    return x


def _with(type: str, number: float, *inputs: Pattern | str) -> Pattern:
    """An operation whose last argument is this number."""

    def has_number(op: Operation) -> bool:
        given = op["exponent" if type == "pow" else "other"]
        return isinstance(given, int | float) and math.isclose(given, number, rel_tol=1e-5)

    return Pattern(type, *inputs, where=has_number)


_CUBIC = Pattern("add", "x", _with("mul", 0.044715, _with("pow", 3, "x")), either_order=True)
_GELU_BY_TANH = Pattern(
    "mul",
    _with("mul", 0.5, "x"),
    _with("add", 1, Pattern("tanh", _with("mul", math.sqrt(2 / math.pi), _CUBIC))),
    either_order=True,
)


def _scales_scores(op: Operation) -> bool:
    product, reader = op["self"].producer if isinstance(op["self"], Variable) else None, op.output.sole_consumer
    if not (product and product.type == "matmul" and product.output.sole_consumer and reader):
        return False
    is_plain = isinstance(op["other"], int | float) and not op.attrs.get("rounding_mode")
    return is_plain and reader.type == "softmax" and not any(value.is_constant for value in product.inputs)


def _with_scaled_queries(op: Operation) -> Variable:
    """The compiler would fold the factor into the softmax, whose input's steps may then be too fine for it."""
    queries, keys = op["self"].producer.inputs
    return call("matmul", call(op.type, queries, op["other"]), keys)


def _beside_zeros(op: Operation) -> Variable | None:
    """What a constant of zeros is added to. The compiler would drop that addition, and a ReLU after it too."""
    pairs = itertools.permutations(op.inputs, 2) if op["alpha"] == 1 else ()
    found = (x for x, other in pairs if other.is_constant and other.is_tensor and not other.value.any())
    return next((x for x in found if (x.shape, x.dtype) == (op.output.shape, op.output.dtype)), None)


def _mask_behind(weights: Variable) -> Variable | None:
    """The input of zeros and ones that `weights` is a cast and a view of."""
    while (op := weights.producer) and (passes_scale(op) or op.type in ("expand", "expand_as", "to")):
        weights = op.inputs[0]
    is_mask = weights.dtype == torch.bool or (weights.producer is None and "mask" in weights.name.lower())
    return weights if is_mask and not weights.dtype.is_floating_point else None


def _total_count(op: Operation) -> Operation | None:
    """The sum that a division divides by, with or without a guard against zero."""
    count = op["other"].producer if isinstance(op["other"], Variable) else None
    if count and count.type == "clamp" and count["max"] is None and 0 <= count.attrs.get("min", 2) <= 1:
        count = count.inputs[0].producer
    return count if count and count.type == "sum" else None


def _check_masked_mean(op: Operation, total: Operation, x: Variable, weights: Variable) -> str | None:
    count, axes = _total_count(op), total.attrs.get("dim") or []
    if not count or len(axes) != 1 or count.attrs.get("dim") != axes or op.attrs.get("rounding_mode"):
        return "it divides by no sum along the same axis"
    mask, counted, axis = _mask_behind(weights), count.inputs[0], axes[0]
    if mask is None or _mask_behind(counted) != mask or len(weights.shape) != len(x.shape):
        return "the weights are not that mask"
    is_same = counted == weights and count["keepdim"] == total["keepdim"]
    # The usual other spelling: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    is_flat = axis == 1 and counted == mask and weights.shape == (*mask.shape, 1) and op["other"].shape[1:] == (1,)
    fits = is_same or (is_flat and len(op.output.shape) == 2)
    return None if fits and weights.shape[axis] == x.shape[axis] else "it counts something else"


def _masked_mean(op: Operation, total: Operation, x: Variable, weights: Variable) -> Variable:
    """A sum and a count would saturate on a text longer than any in calibration. A softmax has the same weights."""
    is_real = weights
    while is_real.dtype.is_floating_point and is_real.producer and is_real.producer.type == "to":
        is_real = is_real.producer.inputs[0]
    scores = call("where", call("to", is_real, dtype=torch.bool), torch.tensor(0.0), torch.tensor(MASKED))
    return call("sum", call("mul", x, call("softmax", scores, total["dim"][0])), total["dim"], total["keepdim"])


def _form(
    types: str | tuple[str, ...],
    rewrite: Callable[[Operation], Variable | list[Variable] | None],
    where: Callable[[Operation], object] = lambda op: True,
) -> Rule:
    def fits(op: Operation) -> bool:
        values = (*op.inputs, op.output)
        return any(value.is_tensor and value.dtype == torch.float32 for value in values) and bool(where(op))

    return Rule("qnn_forms", Pattern(types, name="op", where=fits), rewrite)


_MASKED_SUM = Pattern("sum", Pattern("mul", "x", "weights", either_order=True), name="total")
# In the order in which they sweep the graph: larger patterns first, before their parts are decomposed.
RULES = (
    IN_PARTS,
    Rule("qnn_forms", _GELU_BY_TANH, lambda x: call("gelu", x, approximate="tanh")),
    Rule("qnn_forms", Pattern("div", _MASKED_SUM, name="op"), _masked_mean, _check_masked_mean),
    _form(("mul", "div"), _with_scaled_queries, _scales_scores),
    _form("add", _beside_zeros, _beside_zeros),
    _form("silu", lambda op: call("mul", op["self"], call("sigmoid", op["self"]))),
    _form("prelu", _prelu, lambda op: op["weight"].is_constant),
    _form("layer_norm", _affine_norm, lambda op: not (op["weight"] and op["bias"])),
    _form("clamp", _between_bounds, _is_lone_clamp),
    _form("mT", lambda op: call("transpose", op["self"], -2, -1)),
    _form("stack", _stacked),
    _form("index", _selected, lambda op: len(op.inputs) == 2 and _is_list_of_positions(op.inputs[1])),
    _form("unbind", lambda op: [call("select", op["self"], op["dim"], index) for index in range(len(op.outputs))]),
    _form("roll", _rolled, lambda op: len(op.inputs) == 1 and op["dims"] and _are_short(op)),
    _form("masked_fill", lambda op: call("where", op["mask"], _floats(op["value"]), op["self"])),
    _form(
        "rsub",
        lambda op: op.graph.add_operation("sub", [_floats(op["other"]), _floats(op["self"])]).output,
        lambda op: op["alpha"] == 1,
    ),
    _form(("where", *_BINARY), _on_float_tensors, lambda op: len(op._arguments()) > 1 and _is_mixed(op)),
)
# With float16 at hand these stay as they are, since their results span too wide a range for one grid.
RULES_WITHOUT_FLOAT = (
    _form("linalg_vector_norm", _length, lambda op: op["ord"] == 2),
    _form("square", lambda op: call("mul", op["self"], op["self"])),
    _form("pow", _power, lambda op: op.attrs.get("exponent") in (2, 3)),
    _form("pow", lambda op: call("sqrt", op["self"]), lambda op: op.attrs.get("exponent") == 0.5),
    _form("rsqrt", lambda op: _inverse(call("sqrt", op["self"]))),
    _form("reciprocal", lambda op: _inverse(op["self"])),
)
