"""What lies between convolutions, spelled in the integer kernels that a runtime has for simpler things.

The cheapest way to scale and shift each channel of an integer tensor is a depthwise convolution of one pixel. It also
clamps for free. These rules use it as a *helper*: a layer that the user's model does not have.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fxq.ir.graph import Graph
from fxq.ir.layers import layer_of
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call


def _affine(x: Variable, gains: Tensor | float, shifts: Tensor | float, origin: Operation) -> Variable:
    channels, graph = x.shape[1], x.graph
    gains, shifts = (
        torch.as_tensor(vector, device=graph.device).float().flatten().expand(channels) for vector in (gains, shifts)
    )
    weight = gains.reshape(channels, *[1] * (len(x.shape) - 1))
    helper = graph.add_operation(
        f"conv{len(x.shape) - 2}d", [x, weight, shifts], groups=channels, name=f"{origin.name}_affine"
    )
    helper._origin.update({"module": origin.module, "source": origin.source, "is_helper": True})
    return helper.output


def _silu(op: Operation) -> Variable:
    """The gate reads a copy, so that equalization can rescale the channels of the input."""
    return call("mul", op["self"], call("sigmoid", _affine(op["self"], 1.0, 0.0, op)))


def _gated(op: Operation, x: Variable, gate: Operation) -> None:
    gate.set_input(0, _affine(x, 1.0, 0.0, op))


def _excitation(op: Operation, gate: Operation) -> None:
    """A gate of one pixel is cheap in float. A factor after it lets equalization rescale the product by itself."""
    ones = torch.ones(gate.output.shape[1:], device=op.graph.device)
    factor = op.graph.insert_after(gate.output, "mul", [ones], name=f"{gate.name}_factor")
    factor._origin.update({"module": gate.module, "source": gate.source, "is_helper": True})


def _is_excitation(gate: Operation) -> bool:
    product, shape = gate.output.sole_consumer, gate.output.shape
    if product is None or product.type != "mul" or len(set(product.inputs)) != 2:
        return False
    return set(shape[2:]) == {1} and shape[:2] == product.output.shape[:2] and shape != product.output.shape


def _hard_sigmoid(op: Operation) -> Variable:
    x, layer = op["self"], layer_of(op["self"].producer)
    stored = [layer.weight, layer.bias] if layer and layer.kind == "conv" else [None]
    if (
        op.type == "hardsigmoid"
        and x.sole_consumer
        and all(tensor and tensor.is_parameter and tensor.sole_consumer for tensor in stored)
    ):
        weight, bias = stored
        x.graph._assign({weight: weight.value / 6, bias: bias.value / 6 + 0.5})  # type: ignore[union-attr]
        return call("clamp", x, min=0.0, max=1.0)
    return call("clamp", _affine(x, 1 / 6, 0.5, op), min=0.0, max=1.0)


def _prelu(op: Operation) -> Variable:
    x, slopes = op["self"], op["weight"].value
    if slopes.numel() == 1:
        return call("leaky_relu", x, float(slopes))
    return call("add", _affine(x, slopes, 0.0, op), call("relu", _affine(x, 1 - slopes, 0.0, op)))


def _has_gentle_slopes(op: Operation) -> bool:
    return op["weight"].is_constant and (op["weight"].value.numel() == 1 or bool(op["weight"].value.amax() <= 1))


def _global_mean(op: Operation) -> Variable:
    pooled = call("adaptive_avg_pool2d", op["self"], [1, 1])
    return pooled if op["keepdim"] else call("flatten", pooled, 1)


def _is_over_pixels(op: Operation) -> bool:
    return len(op["self"].shape) == 4 and sorted(axis % 4 for axis in op.attrs.get("dim") or ()) == [2, 3]


def _channel_constant(op: Operation) -> Tensor | None:
    """What a `mul` or an `add` applies to each channel, if that is all it does."""
    x, other = op["self"], op["other"]
    if not isinstance(other, Variable) or not other.is_constant or op.attrs.get("alpha", 1) != 1:
        return None
    along_channels = (x.shape[1], *[1] * (len(x.shape) - 2)) if len(x.shape) > 2 else None
    fits = along_channels and other.shape in (along_channels, (1, *along_channels)) and other.dtype == x.dtype
    return other.value if fits and other.value.isfinite().all() else None


def _scale_and_shift(op: Operation) -> Variable | None:
    x, constant = op["self"], _channel_constant(op)
    assert constant is not None
    if op.type == "mul":
        return _affine(x, constant, 0.0, op)
    if x.sole_consumer and (helper := layer_of(x.producer)) and helper.is_helper and helper.bias:
        helper.bias.value = helper.bias.value + constant.flatten()
        return x
    return _affine(x, 1.0, constant, op)


def _spreads_pixels(op: Operation) -> bool:
    """Whether a transposed convolution's windows tile its output."""
    layer, steps = layer_of(op), {*op["stride"], *op["weight"].shape[2:]}
    is_plain = (
        not any(op["padding"]) and not any(op["output_padding"]) and set(op["dilation"]) == {1} and op["groups"] == 1
    )
    return layer is not None and is_plain and len(steps) == 1 and all(value.is_parameter for value in op.inputs[1:])


def _convolution_and_shuffle(op: Operation) -> Variable:
    """Each of a window's pixels becomes a channel of its own."""
    weight, bias, factor = op["weight"], op["bias"], op["stride"][0]
    add = op.graph.add_parameter
    filters = add(weight.name, weight.value.flatten(1).T[..., None, None].contiguous())
    biases = bias and add(bias.name, bias.value.repeat_interleave(factor**2))
    x = op.graph.add_operation("conv2d", [op["input"], filters, biases], name=op.name).output
    x.producer._origin.update({"module": op.module, "source": op.source, "fused": op._origin.get("fused", ())})  # type: ignore[union-attr]
    if (activation := op.output.sole_consumer) and activation.type == "relu":  # it fuses only before the shuffle
        op.graph.remove(activation)
        x = call("relu", x)
    return call("pixel_shuffle", x, factor)


def _form(
    types: str | tuple[str, ...],
    rewrite: Callable[[Operation], Variable | None],
    where: Callable[[Operation], object] | None = None,
) -> Rule:
    def fits(op: Operation) -> bool:
        x = op.inputs[0]
        is_image = 3 <= len(x.shape) <= 5 and None not in x.shape and x.dtype == op.output.dtype == torch.float32
        return is_image and not x.is_constant and bool(where is None or where(op))

    return Rule("decompositions", Pattern(types, name="op", where=fits), rewrite)


RULES = (
    _form("silu", _silu),
    Rule(
        "decompositions",
        Pattern(
            "mul",
            "x",
            Pattern(
                "sigmoid", "x", name="gate", where=lambda op: op.output.sole_consumer and 3 <= len(op.output.shape) <= 5
            ),
            name="op",
            either_order=True,
        ),
        _gated,
    ),
    _form("hardswish", lambda op: call("mul", op["self"], _hard_sigmoid(op))),
    _form("hardsigmoid", lambda op: None if _is_excitation(op) else _hard_sigmoid(op)),
    Rule(
        "decompositions",
        Pattern(
            "mul", Pattern(("sigmoid", "hardsigmoid"), name="gate", where=_is_excitation), name="op", either_order=True
        ),
        _excitation,
    ),
    _form("prelu", _prelu, _has_gentle_slopes),
    _form("mean", _global_mean, _is_over_pixels),
    _form(("mul", "add"), _scale_and_shift, lambda op: _channel_constant(op) is not None),
    _form("conv_transpose2d", _convolution_and_shuffle, lambda op: len(op.output.shape) == 4 and _spreads_pixels(op)),
)
_MOVING_AXES = (
    "flatten", "linear", "matmul", "permute", "reshape", "select", "squeeze", "transpose", "unflatten", "unsqueeze",
)  # fmt: skip


def images(graph: Graph) -> set[Operation]:
    """What derives from a convolution and still has its channels on axis 1, where their number is fixed."""
    found = set[Operation]()
    for op in graph.operations.values():
        if (layer := layer_of(op)) and layer.kind != "linear":
            found.update([op] * (len(op.output.shape) + layer.channel_axis == 1))
        elif not found.isdisjoint(op.parents) and op.type not in _MOVING_AXES:
            found.add(op)
    return found
