"""A convolution that reads a normalized uint8 image reads the bytes themselves, with the normalization in its weights.

The bytes are their own codes, so they take no rounding and no conversion.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.planning.schemes import Scheme
from fxq.rewrite.pattern import call

BYTE_RANGE = (-128.0, 128.0)  # centred, or the rounding errors of a filter would add up to an offset
_ARITHMETIC = ("add", "div", "mul", "sub")


def takes_bytes(scheme: Scheme) -> bool:
    return scheme.activations == Format(8) and not scheme.dynamic


def bytes_behind(variable: Variable) -> Variable | None:
    """The uint8 tensor of which `variable` is the centred form."""
    centring = variable.producer
    if not (centring and centring.type == "sub" and dict(centring.attrs) == {"other": 128, "alpha": 1}):
        return None
    cast = centring.inputs[0].producer
    return cast.inputs[0] if cast and cast.type == "to" and cast.inputs[0].dtype == torch.uint8 else None


def centring_steps(graph: Graph) -> set[Operation]:
    """The casts and subtractions that a file leaves out, since it reads the bytes as codes."""
    ends = (op for op in graph.operations.values() if op.type == "sub" and bytes_behind(op.output))
    return {step for op in ends for step in (op, *op.parents)}


def fold_normalization(layer: Layer) -> None:
    """If `layer` is such a convolution."""
    if layer.op.type != "conv2d" or layer.groups > 1 or len(layer.input.shape) != 4 or bytes_behind(layer.input):
        return
    image, margins = _unpadded(layer)
    if not (way := _way_from_bytes(image)):
        return
    black, white = (_response(way, level) for level in (0, 255))
    if black is None or white is None:
        return
    gains = (white - black) / 255
    # A border of zeros becomes one of the byte that is nearest to zero in each channel.
    border = (-black / gains).round()
    if any(map(any, margins)) and not ((border >= 0) & (border <= 255)).all():
        return
    order = next((op["dims"] for op in way if op.type == "permute"), [0, 1, 2, 3])
    source, graph, old = way[0].inputs[0], layer.op.graph, layer.op.inputs
    shape = [len(border) if axis == order[1] % 4 else 1 for axis in range(4)]
    for axis, sides in zip(order[2:], margins, strict=True):
        source = _bordered(source, border.view(shape), axis, sides)
    centred = call("sub", call("to", call("permute", source, order), dtype=torch.float32), 128)
    weight, bias = layer.weight.value, layer.bias.value if layer.bias else 0
    stored = {"weight": weight * gains[:, None, None], "bias": bias + weight.sum((2, 3)) @ (black + 128 * gains)}
    parameters = {role: graph.add_parameter(f"{layer.name}.{role}", value) for role, value in stored.items()}
    layer.op._set_arguments({"input": centred, **parameters, "padding": [0, 0]})
    graph._erase_unused(old)


def _unpadded(layer: Layer) -> tuple[Variable, list[list[int]]]:
    """The image, and the zeros before and after each of its two axes."""
    margins, pad = [[margin, margin] for margin in (layer.op["padding"] * 2)[:2]], layer.input.producer
    if not (pad and pad.type == "pad" and pad["mode"] == "constant" and not pad["value"] and len(pad["pad"]) == 4):
        return layer.input, margins
    if not all(isinstance(margin, int) and margin >= 0 for margin in pad["pad"]):
        return layer.input, margins
    (left, right, top, bottom), (rows, columns) = pad["pad"], (margin for margin, _ in margins)
    return pad.inputs[0], [[rows + top, rows + bottom], [columns + left, columns + right]]


def _way_from_bytes(image: Variable) -> list[Operation]:
    """Casts, arithmetic with constants and at most one change of the axes' order; or nothing."""
    way: list[Operation] = []
    while (op := image.producer) and op.type in ("to", "permute", *_ARITHMETIC):
        is_affine = all(value.is_constant for value in op.inputs[1:]) and not op.attrs.get("rounding_mode")
        if not is_affine or (op.type != "permute" and not op.output.dtype.is_floating_point):
            return []
        if op.type != "permute" and op.output.shape != op.inputs[0].shape:
            return []
        way.insert(0, op)
        image = op.inputs[0]
    return way if image.dtype == torch.uint8 and sum(op.type == "permute" for op in way) <= 1 else []


def _response(way: Sequence[Operation], level: int) -> Tensor | None:
    """What each channel becomes for this byte, if that is finite, and the same for every pixel."""
    source = way[0].inputs[0]
    values = {source: torch.full(source.shape, level, dtype=torch.uint8, device=source.graph.device)}

    def read(variable: Variable) -> Tensor:
        return values.get(variable, variable.value)

    for op in way:
        args, kwargs = op._call(read)
        values.update(op._results(op._operator(*args, **kwargs)))
    image = values[way[-1].output]
    return image[0, :, 0, 0] if (image == image[:1, :, :1, :1]).all() and image.isfinite().all() else None


def _bordered(image: Variable, border: Tensor, axis: int, sides: Sequence[int]) -> Variable:
    if not any(sides):
        return image
    graph = image.graph
    line = call("expand_as", graph.add_constant("border", border.to(torch.uint8)), call("narrow", image, axis, 0, 1))
    return graph.add_operation("cat", [[line] * sides[0] + [image] + [line] * sides[1], axis]).output
