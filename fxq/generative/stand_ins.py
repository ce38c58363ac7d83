"""Modules that stand for a quantized graph's layers while the model's own code is captured again."""

import torch
from torch import Tensor, nn

from fxq.generative.operators import marked
from fxq.ir.layers import Layer
from fxq.modules.replacing import input_quantizer
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.onnx.markers import Marker


class StandIns:
    """Makes them. `markers` go by the index that a captured `marked` operation has."""

    def __init__(self) -> None:
        self.markers: list[Marker] = []

    def layer(self, layer: Layer) -> nn.Module | None:
        is_plain = layer.bias_quantizer or not layer.bias
        return _Layer(self, layer) if layer.kind in ("conv", "linear") and is_plain else None

    def weight(self, layer: Layer) -> nn.Module:
        return _Weight(self, layer)

    def mark(self, marker: Marker, values: Tensor | None = None) -> Tensor:
        if marker not in self.markers:
            self.markers.append(marker)
        shape = marker.variable.shape if values is None else marker.shape_for(values)
        return marked(values, self.markers.index(marker), list(shape))


class _Layer(nn.Module):
    def __init__(self, maker: StandIns, layer: Layer) -> None:
        super().__init__()
        self._maker, self._layer = maker, layer
        self.weight = torch.zeros(()).expand(layer.weight.shape)  # models read its type
        self.stride = tuple(stride for _, stride, *_ in layer.windows) if layer.kind == "conv" else None

    def forward(self, values: Tensor) -> Tensor:
        layer, mark = self._layer, self._maker.mark
        outer, is_rounded = values.shape[:-1], input_quantizer(layer) is not None
        if layer.kind == "linear" and is_rounded and len(layer.input.shape) == 2:
            values = values.reshape(-1, values.shape[-1])
        if is_rounded:
            values = mark(Marker("activation", layer.input), values)
        if layer.kind == "linear":
            result = mark(Marker("linear", layer.op.output, layer), values)
            return result if result.dim() == len(outer) + 1 else result.reshape(*outer, layer.channels)
        result = mark(Marker("conv", layer.op.output, layer), values)
        if (reader := layer.op.output.sole_consumer) and isinstance(reader.quantizer, ActivationQuantizer):
            return mark(Marker("activation", reader.output), result)
        return result


class _Weight(nn.Module):
    def __init__(self, maker: StandIns, layer: Layer) -> None:
        super().__init__()
        self._maker, self._layer = maker, layer

    def forward(self, indices: Tensor | None = None) -> Tensor:
        layer, mark = self._layer, self._maker.mark
        if indices is None:
            return mark(Marker("weight", layer.op.inputs[layer.weight_port], layer))
        return mark(Marker("embedding", layer.op.output, layer), indices)
