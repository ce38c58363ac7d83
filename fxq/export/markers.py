"""A graph as PyTorch's exporter sees it: float operators, and marker nodes that `lowering` expands afterwards.

The exporter thus never handles a quantized weight, and needs no type that PyTorch lacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn

from fxq.export import kernels
from fxq.export.translation import SPELLINGS
from fxq.ir import wiring
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layers_of
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, WeightQuantizer
from fxq.targets.target import Target

DOMAIN = "fxq"


@dataclass(frozen=True)
class Marker:
    kind: Literal["activation", "weight", "bias", "linear", "embedding", "barrier"]
    variable: Variable  # that the marker yields
    layer: Layer | None = None
    grid: Variable | None = None  # whose quantizer an activation borrows


class MarkedGraph(nn.Module):
    """Tracing this fills `markers`. Each marker node holds its index there."""

    def __init__(self, graph: Graph, target: Target, *, has_qdq: bool) -> None:
        super().__init__()
        self.stored = graph._compiled()
        interpreter = _Marking(graph, target, has_qdq)
        self.call, self.markers = interpreter.run, lambda: interpreter.markers

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(*tensors, enable_io_processing=False)


class _Marking(fx.Interpreter):
    def __init__(self, graph: Graph, target: Target, has_qdq: bool) -> None:
        super().__init__(graph._compiled())
        self.extra_traceback = False
        self.markers: list[Marker] = []
        self._owner = graph
        self._absorbed = {op._node for op in graph.operations.values() if has_qdq and kernels.is_absorbed(op)}
        self._unfolded = {layer for layer in all_layers(graph) if has_qdq and kernels.is_unfolded(layer, target)}
        # ONNX Runtime moves a quantizer ahead of a max pool by itself. OpenVINO would pool floats.
        self._quantizes_before_pools = has_qdq and target.runtime == "openvino"

    def run_node(self, n: fx.Node) -> Any:
        value = self._operation(Operation(self._owner, n)) if wiring.is_operation(n) else super().run_node(n)
        variable = Variable(self._owner, n)
        producer = variable.producer if wiring.is_variable(n) else None
        is_moved = producer and passes_scale(producer) and not kernels.is_conv_padding(producer)
        # Between two quantizers with the same scale, the runtime moves integers.
        if is_moved and isinstance(variable.quantizer, ActivationQuantizer):
            return self._mark(Marker("activation", variable), [value], value.shape)
        return value

    def _operation(self, op: Operation) -> Any:
        if op._node in self._absorbed:
            return self.env[op.inputs[0]._node]
        if isinstance(op.quantizer, WeightQuantizer | BiasQuantizer):
            return None  # each layer marks its own
        if op.quantizer:
            value = self.env[op.inputs[0]._node]
            return (
                value
                if kernels.is_inside_kernel(op)
                else self._mark(Marker("activation", op.output), [value], value.shape)
            )
        values = {node: self.env[node] for node in op._node.all_input_nodes}
        for layer in layers_of(op):
            if layer.weight_quantizer and layer.kind in ("linear", "embedding"):
                return self._whole_layer(layer)
            if layer in self._unfolded:
                return self._patch_product(layer)
            values |= self._layer_inputs(layer)
        if kernels.fuses_wrongly(op):
            values |= self._barred(op.inputs[0])
        if self._quantizes_before_pools and (grid := kernels.grid_after_max_pool(op)):
            source = op.inputs[0]
            value = values[source._node]
            values[source._node] = self._mark(Marker("activation", source, grid=grid), [value], value.shape)
        if kernels.is_global_pool(op):  # the exporter would write ReduceMean, which has no integer kernel
            pooled = values[op.inputs[0]._node]
            return _node("GlobalAveragePool", [pooled], {}, (*pooled.shape[:2], 1, 1))
        args, kwargs = fx.map_arg((op._node.args, op._node.kwargs), values.__getitem__)
        return SPELLINGS.get(op._node.target, op._node.target)(*args, **kwargs)  # type: ignore[operator]

    def _whole_layer(self, layer: Layer) -> Tensor:
        values = self.env[layer.input._node]
        if layer.kind == "embedding":
            return self._mark(Marker("embedding", layer.op.output, layer), [values], (*values.shape, layer.channels))
        return self._product(layer, values)

    def _patch_product(self, layer: Layer) -> Tensor:
        patches = _patches(self.env[layer.input._node], layer.weight.shape[2:])
        patches = self._mark(Marker("activation", layer.op.output, grid=layer.input), [patches], patches.shape)
        return _moved(self._product(layer, patches), -1, layer.channel_axis)

    def _product(self, layer: Layer, values: Tensor) -> Tensor:
        result = self._mark(Marker("linear", layer.op.output, layer), [values], (*values.shape[:-1], layer.channels))
        return result + self.env[layer.op["bias"]._node] if layer.bias and not layer.bias_quantizer else result

    def _layer_inputs(self, layer: Layer) -> dict[fx.Node, Tensor]:
        if not layer.weight_quantizer:
            # Between a DequantizeLinear and a QuantizeLinear, ONNX Runtime would quantize a float weight on its own.
            return self._barred(layer.input)
        stored = {
            "weight": layer.op.inputs[layer.weight_port],
            **({"bias": layer.op["bias"]} if layer.bias_quantizer else {}),
        }
        return {v._node: self._mark(Marker(kind, v, layer), [], v.shape) for kind, v in stored.items()}  # type: ignore[arg-type]

    def _barred(self, variable: Variable) -> dict[fx.Node, Tensor]:
        if not variable.quantizer:
            return {}
        value = self.env[variable._node]
        return {variable._node: self._mark(Marker("barrier", variable), [value], value.shape)}

    def _mark(self, marker: Marker, inputs: Sequence[Tensor], shape: Sequence[Any]) -> Tensor:
        self.markers.append(marker)
        return _node(f"{DOMAIN}::Marker", inputs, {"index": len(self.markers) - 1}, shape)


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
