"""Operations with weights, and where their channels lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fxq.ir import operators
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import BiasQuantizer, WeightQuantizer

Kind = Literal["conv", "conv_transpose", "linear", "matmul", "embedding", "recurrent", "custom"]


@dataclass(frozen=True)
class Layer:
    """One weight of an operation. It reads the graph afresh, so it stays right as quantizers are inserted."""

    op: Operation
    kind: Kind
    weight_port: int
    weight_axis: int = 0  # of its output channels

    @property
    def name(self) -> str:
        return self.op.module or self.op.name

    @property
    def is_decomposed(self) -> bool:
        """Whether a rule made it of another operator. Earlier releases left those float."""
        return self.op._origin.get("decomposed", False)

    @property
    def input_port(self) -> int:
        return 1 if self.weight_port == 0 else 0

    @property
    def input(self) -> Variable:
        return self.op.inputs[self.input_port]

    @property
    def weight(self) -> Variable:
        """The float weight."""
        return unquantized(self.op.inputs[self.weight_port])

    @property
    def weight_quantizer(self) -> WeightQuantizer | None:
        quantizer = self.op.inputs[self.weight_port].quantizer
        return quantizer if isinstance(quantizer, WeightQuantizer) else None

    @property
    def tied(self) -> list[Layer]:
        """The quantized layers that read its float weight, this one among them."""
        readers = (layer for node in self.weight.consumers for op in node.children for layer in layers_of(op))
        return [layer for layer in readers if layer.weight == self.weight]

    @property
    def takes_bias(self) -> bool:
        return self.kind in ("conv", "conv_transpose", "linear")

    @property
    def bias(self) -> Variable | None:
        """The float bias."""
        return unquantized(bias) if self.takes_bias and (bias := self.op["bias"]) else None

    @property
    def bias_quantizer(self) -> BiasQuantizer | None:
        quantizer = self.op["bias"].quantizer if self.bias else None
        return quantizer if isinstance(quantizer, BiasQuantizer) else None

    @property
    def groups(self) -> int:
        return self.op["groups"] if self.kind in ("conv", "conv_transpose") else 1

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "conv" and self.weight.shape[:2] == (self.groups, 1) and self.groups > 1

    @property
    def is_helper(self) -> bool:
        return self.op._is_helper

    @property
    def reads_pixels(self) -> bool:
        return self.kind == "conv" and self.weight.shape[1] <= 4

    @property
    def cuts_patches(self) -> bool:
        """Whether it is a convolution whose windows tile its input, as at the start of a vision transformer."""
        if self.kind != "conv" or self.groups > 1 or any(self.op["padding"]) or set(self.op["dilation"]) != {1}:
            return False
        kernel, stride = list(self.weight.shape[2:]), self.op["stride"]
        return max(kernel) > 1 and kernel in (stride, stride * len(kernel))

    @property
    def windows(self) -> list[tuple[int, int, int, int]]:
        """For each axis that a convolution slides along: its taps, stride, padding and dilation."""
        kernel = self.weight.shape[2:]
        settings = (self.op[name] for name in ("stride", "padding", "dilation"))
        return list(zip(kernel, *(sizes * (len(kernel) // len(sizes)) for sizes in settings), strict=True))

    @property
    def channel_axis(self) -> int:
        """Of the input and the output, from the end, since a convolution may come without a batch axis."""
        return 1 - len(self.weight.shape) if self.kind in ("conv", "conv_transpose") else -1

    @property
    def channels(self) -> int:
        return self.op.output.shape[self.channel_axis]


def unquantized(variable: Variable) -> Variable:
    """What the quantizer that yields `variable` reads, if there is one."""
    return producer.inputs[0] if (producer := variable.producer) and producer.quantizer else variable


def layers_of(op: Operation) -> list[Layer]:
    """The constant weights of `op`."""
    candidates: list[Layer] = []
    if op.type in operators.CONVOLUTIONS:
        candidates = [Layer(op, "conv", 1)]
    elif op.type in operators.TRANSPOSED_CONVOLUTIONS:
        candidates = [Layer(op, "conv_transpose", 1, weight_axis=1)]
    elif op.type == "linear":
        candidates = [Layer(op, "linear", 1)]
    elif op.type == "embedding":
        candidates = [Layer(op, "embedding", 0)]
    elif op.type == "matmul" and not op._inserted:
        left, right = (len(variable.shape) for variable in op.inputs)
        candidates = [Layer(op, "matmul", 0, left - 2), Layer(op, "matmul", 1, right - 1)]
    elif op.type in operators.RECURRENT:
        ports = range(len(op.inputs) - len(op["params"]), len(op.inputs))
        candidates = [Layer(op, "recurrent", port) for port in ports]
    elif (custom := operators.CUSTOM.get(op._operator)) and custom.role == "weighted":
        candidates = [Layer(op, "custom", 1)]
    return [layer for layer in candidates if is_weight(layer.weight) and not op.output.is_constant]


def layer_of(op: Operation | None) -> Layer | None:
    """`op` as a convolution or linear layer, if it is one."""
    return next((layer for layer in layers_of(op) if layer.takes_bias), None) if op else None


def all_layers(graph: Graph) -> list[Layer]:
    return [layer for op in graph.operations.values() for layer in layers_of(op)]


def inserted_before(variable: Variable) -> dict[str, Operation]:
    """What transforms of channels put before a layer's input, by type: "matmul", "sub" and "mul", in that order."""
    steps: dict[str, Operation] = {}
    op = unquantized(variable).producer
    while op and op._inserted == "before":
        steps, op = {op.type: op, **steps}, op.inputs[0].producer
    return steps


def inserted_after(layer: Layer) -> Operation | None:
    """The multiplication that undoes the scaling of its output channels, or of a table's columns."""
    op = layer.op.output.sole_consumer
    op = op.output.sole_consumer if op and op.quantizer else op
    return op if op and op._inserted == "after" else None


def is_weight(variable: Variable) -> bool:
    return (
        variable.is_constant and variable.dtype.is_floating_point and len(variable.shape) >= 2 and all(variable.shape)
    )
