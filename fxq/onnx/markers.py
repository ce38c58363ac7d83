"""A graph as PyTorch's exporter sees it: float operators, and marker nodes that `lowering` expands afterwards.

The exporter thus never handles a quantized weight, and needs no type that PyTorch lacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.executor import Values
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of, layers_of, unquantized
from fxq.ir.operators import CONVOLUTIONS
from fxq.ir.plan import Plan
from fxq.ir.queries import changes_no_code
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, DynamicQuantizer, WeightQuantizer
from fxq.onnx.dialect import Dialect
from fxq.onnx.kernels import StoringKernel
from fxq.onnx.translation import spell
from fxq.planning.bytes import BYTE_RANGE, bytes_behind
from fxq.planning.kernels import Kernel

DOMAIN = "fxq"


@dataclass(frozen=True)
class Marker:
    kind: Literal["activation", "weight", "bias", "operand", "conv", "linear", "embedding", "barrier", "kernel"]
    variable: Variable  # that the marker yields
    layer: Layer | None = None
    grid: Variable | None = None  # whose quantizer an activation borrows

    def shape_for(self, values: Tensor) -> Sequence[Any]:
        """Of what it yields from these."""
        if (layer := self.layer) is None:
            return values.shape
        if self.kind == "embedding":
            return *values.shape, layer.weight.shape[1]
        if self.kind == "linear":
            return *values.shape[:-1], layer.channels
        sizes = [
            (size + 2 * margin - spacing * (taps - 1) - 1) // step + 1
            for size, (taps, step, margin, spacing) in zip(values.shape[2:], layer.windows, strict=True)
        ]
        return values.shape[0], layer.channels, *sizes


def kernel_of(op: Operation, plan: Plan[Dialect]) -> Kernel | None:
    """None for float, and for a user's kernel in a loaded model, which has only its name."""
    return next((kernel for kernel in plan.backend.kernels if kernel.name == plan[op].kernel), None)


def storing_kernel(op: Operation, plan: Plan[Dialect]) -> StoringKernel | None:
    return kernel if isinstance(kernel := kernel_of(op, plan), StoringKernel) else None


def marker_node(inputs: Sequence[Tensor], index: int, shape: Sequence[Any]) -> Tensor:
    return _node(f"{DOMAIN}::Marker", inputs, {"index": index}, shape)


class Marking:
    """Tracing `run` fills `markers`. Each marker node holds its index there."""

    def __init__(self, graph: Graph, plan: Plan[Dialect], has_qdq: bool) -> None:
        self.markers: list[Marker] = []
        self._graph, self._plan, self._has_qdq = graph, plan, has_qdq
        self._absorbed = {op for op in graph.operations.values() if has_qdq and _is_absorbed(op, plan)}

    def run(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        self._values = Values(zip(self._graph.inputs.values(), inputs, strict=True))
        for op in self._graph.operations.values():
            self._values.update(op._results(self._operation(op)))
            # Between two quantizers with the same scale, the runtime moves integers.
            for moved in op.outputs if passes_scale(op) and not _is_conv_padding(op) else ():
                if isinstance(moved.quantizer, ActivationQuantizer):
                    self._values[moved] = self._around(Marker("activation", moved), moved)
            if self._has_qdq and not op.quantizer and self._plan[op].writes_nodes:
                self._values[op.output] = self._kernel_form(op)
        return tuple(self._values[output] for output in self._graph.outputs.values())

    def _operation(self, op: Operation) -> Any:
        if isinstance(op.quantizer, WeightQuantizer | BiasQuantizer):
            if all(map(layers_of, op.children)):
                return None  # each layer marks its own
            return self._mark(Marker("operand", op.output), [], op.output.shape)
        # A quantizer with blocks only simulates what a kernel does by itself.
        if op in self._absorbed or (isinstance(op.quantizer, DynamicQuantizer) and op.quantizer.format.block):
            return self._values[op.inputs[0]]
        if op.quantizer:
            may_be_codes = self._has_qdq and getattr(op.quantizer, "fixed", None) == BYTE_RANGE
            codes = bytes_behind(op.inputs[0]) if may_be_codes else None
            return self._around(Marker("activation", op.output), codes or op.inputs[0])
        if op._is_helper and (helper := layer_of(op)) and not helper.weight_quantizer:  # in float, plain is faster
            gains = self._values[op["weight"]].squeeze(1)
            return self._values[helper.input] * gains + self._values[op["bias"]].reshape(gains.shape)
        marked: dict[Variable, Tensor] = {}
        for layer in (layer for layer in layers_of(op) if layer.weight_quantizer):
            if layer.kind == "linear":
                return self._product(layer, self._values[layer.input])
            if layer.kind == "embedding":
                return self._around(Marker("embedding", op.output, layer), layer.input)
            if self._has_qdq and (kernel := storing_kernel(op, self._plan)) and kernel.unfolds:
                return self._patch_product(layer)
            if _is_plain_convolution(layer):  # one marker, where weight, bias and operator would be three to trace
                return self._around(Marker("conv", op.output, layer), layer.input)
            marked |= self._stored_inputs(layer)
        for guarded in (
            variable for variable in self._plan.backend.guarded_inputs(op) if self._has_qdq and variable.quantizer
        ):
            marked[guarded] = self._around(Marker("barrier", guarded), guarded)
        if self._has_qdq and (grid := self._plan.backend.grid_before(op)):
            marked[op.inputs[0]] = self._around(Marker("activation", op.inputs[0], grid=grid), op.inputs[0])
        if _is_global_pool(op):  # the exporter would write ReduceMean, which has no integer kernel
            pooled = self._values[op.inputs[0]]
            return _node("GlobalAveragePool", [pooled], {}, (*pooled.shape[:2], 1, 1))
        args, kwargs = op._call(lambda variable: marked[variable] if variable in marked else self._values[variable])
        return spell(op, args, kwargs)

    def _kernel_form(self, root: Operation) -> Tensor:
        """The plain operators, traced already, give the shape. Nothing reads them after."""
        choice = self._plan[root]
        if kernel_of(root, self._plan) is None:
            raise FxqError(
                f"The kernel {choice.kernel!r} writes its own nodes, and a saved model holds no code. Set "
                "`quantized.target` to the Target that has it."
            )
        inside = [op for op in map(self._graph.operations.__getitem__, choice.operations) if not root < op]
        read = dict.fromkeys(variable for op in inside for variable in op.inputs if variable.producer not in inside)
        inputs = [self._values[value] for value in read if value.is_tensor and not unquantized(value).is_constant]
        return self._mark(Marker("kernel", root.output), inputs, self._values[root.output].shape)

    def _patch_product(self, layer: Layer) -> Tensor:
        patches = _patches(self._values[layer.input], layer.weight.shape[2:])
        patches = self._mark(Marker("activation", layer.op.output, grid=layer.input), [patches], patches.shape)
        return _moved(self._product(layer, patches), -1, layer.channel_axis)

    def _product(self, layer: Layer, values: Tensor) -> Tensor:
        result = self._mark(marker := Marker("linear", layer.op.output, layer), [values], marker.shape_for(values))
        return result + self._values[layer.op["bias"]] if layer.bias and not layer.bias_quantizer else result

    def _stored_inputs(self, layer: Layer) -> dict[Variable, Tensor]:
        stored = [Marker("weight", layer.op.inputs[layer.weight_port], layer)]
        stored += [Marker("bias", layer.op["bias"], layer)] if layer.bias_quantizer else []
        return {marker.variable: self._mark(marker, [], marker.variable.shape) for marker in stored}

    def _around(self, marker: Marker, source: Variable) -> Tensor:
        return self._mark(marker, [self._values[source]], marker.shape_for(self._values[source]))

    def _mark(self, marker: Marker, inputs: Sequence[Tensor], shape: Sequence[Any]) -> Tensor:
        self.markers.append(marker)
        return marker_node(inputs, len(self.markers) - 1, shape)


def _is_absorbed(op: Operation, plan: Plan[Dialect]) -> bool:
    """Whether `op` is a clamp that a file can do without."""
    return changes_no_code(op) and not (plan[op].kernel and plan[op].operations == (op.name,))


def _is_plain_convolution(layer: Layer) -> bool:
    if layer.kind != "conv" or isinstance(layer.op["padding"], str):
        return False
    if (source := layer.input.producer) and _is_conv_padding(source):  # onnxscript merges the two
        return False
    return len(layer.input.shape) == len(layer.weight.shape) and bool(layer.bias_quantizer or not layer.bias)


def _is_conv_padding(op: Operation) -> bool:
    """Whether `op` pads with zeros that the convolution after it can add itself."""
    reader = op.output.sole_consumer if op.type == "pad" and op["mode"] == "constant" else None
    return reader is not None and reader.type in CONVOLUTIONS


def _is_global_pool(op: Operation) -> bool:
    return op.type == "adaptive_avg_pool2d" and op["output_size"] == [1, 1] and len(op.output.shape) == 4


def _patches(images: Tensor, kernel: Sequence[int]) -> Tensor:
    """The windows that tile `images`, each along the last axis and in the order of `kernel_rows`."""
    patches = _moved(images, -1 - len(kernel), -1)
    for axis, taps in enumerate(reversed(kernel), 2):
        *outer, size = patches.shape[: 1 - axis]
        *inner, width = patches.shape[1 - axis :]
        count = size // taps
        tiles = torch.ops.aten.slice(patches, -axis, 0, count * taps).reshape(*outer, count, taps, *inner, width)
        patches = _moved(tiles, -axis, -2).reshape(*outer, count, *inner, taps * width)
    return patches


def _moved(values: Tensor, source: int, destination: int) -> Tensor:
    """`movedim`, which would cost the exporter a second trace."""
    axes = list(range(values.dim()))
    moved = axes.pop(source)
    axes.insert(destination % values.dim(), moved)
    return values.permute(axes)


def _node(type: str, inputs: Sequence[Tensor], attrs: dict[str, Any], shape: Sequence[Any]) -> Tensor:
    return torch.onnx.ops.symbolic(
        type, inputs, attrs, dtype=torch.float32, shape=shape, version=1 if "::" in type else None
    )
