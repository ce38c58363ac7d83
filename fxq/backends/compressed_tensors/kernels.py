"""The formats that vLLM multiplies, and the layers that it keeps in float."""

import dataclasses

from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel, Match, Situation
from fxq.planning.schemes import Scheme, named_scheme
from fxq.rewrite.pattern import Pattern

_GROUPS = (32, 64, 128)  # those of the Marlin kernel
_INT8, _FP8 = Format(8, symmetric=True), Format(8, symmetric=True, exponent_bits=4)


class _Product(Kernel):
    def _refusal(self, match: Match, situation: Situation) -> str | None:
        [layer] = match.layers
        block = (operands := situation.operands(layer)) and operands.weights.block
        if block and layer.weight.shape[1] % block:
            return f"its {layer.weight.shape[1]} inputs are no multiple of {block}"
        return super()._refusal(match, situation)


def _product(name: str, *schemes: Scheme) -> Kernel:
    return _Product(name, Pattern("linear", where=layers_of), schemes=schemes, output="float")


def _in_groups(bits: int, *, symmetric: bool = True) -> list[Scheme]:
    """The runtime casts scales to the model's type. Both of the 16-bit types hold those of bfloat16."""
    return [Scheme(Format(bits, symmetric=symmetric, granularity=size, scale="bfloat16")) for size in _GROUPS]


def _static_and_dynamic(element: Format) -> list[Scheme]:
    weights, by_token = (dataclasses.replace(element, granularity=each) for each in ("channel", "token"))
    return [Scheme(weights, element), Scheme(weights, by_token, dynamic=True)]


# A scheme's name stands for the first that has it.
KERNELS = (
    _product("WNA16", named_scheme("w8"), *_in_groups(8), *_in_groups(4, symmetric=False), *_in_groups(4)),
    _product("W8A8", *_static_and_dynamic(_INT8)),
    _product("FP8", *_static_and_dynamic(_FP8)),
    _product("NVFP4", named_scheme("nvfp4")),
    _product("MXFP4", named_scheme("mxfp4")),
    Kernel.FLOAT,
)


def why_float(layer: Layer) -> str | None:
    """For the layers that the runtimes build without quantization, or do not load with it."""
    if layer.kind == "embedding":
        return "the target keeps tables in float"
    ends = _before_next_layers(layer.op)
    if any(op.type in ("topk", "sort", "argmax", "max") for op in ends) or layer.channels == 1:
        return "the target keeps routers in float"
    logits = layer.op.graph.outputs.get("logits")
    return "the target keeps the head in float" if logits and logits.producer in ends else None


def _before_next_layers(start: Operation) -> set[Operation]:
    """`start`, and what follows from it and from no other layer."""
    found, waiting = {start}, [start]
    while waiting:
        for op in waiting.pop().children:
            is_joining = sum(value.is_tensor and not value.is_constant for value in set(op.inputs)) > 1
            if not (op in found or is_joining or layers_of(op)):
                found.add(op)
                waiting.append(op)
    return found
