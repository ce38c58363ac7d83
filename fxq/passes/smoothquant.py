"""Smoothing (Xiao et al., "SmoothQuant", ICML 2023) and centring (Wei et al., "Outlier Suppression+", EMNLP 2023).

A few channels of a transformer's activations are far larger than the rest, or far off zero, and so are the columns of a
table in their own units. The input of a layer becomes `(x - shift) / divisor` for each channel, and its weight and bias
undo that.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fxq.calibration.calibrator import free_quantizer_nodes, make_room_for_biases
from fxq.ir.graph import Graph
from fxq.ir.layers import Kind, Layer, all_layers, layer_of, layers_of
from fxq.ir.views import Operation, Variable
from fxq.passes.balancing import Balancing
from fxq.passes.channels import Channels, Reader, activation_noise, is_private, is_uniform
from fxq.passes.folding import scaling_writers, shifting_writers
from fxq.passes.output_scaling import output_scaling, scalable_outputs
from fxq.passes.protocol import Samples
from fxq.passes.splitting import outlier_copies
from fxq.passes.transforms import ChannelTransform, apply_transform, must_fold, prepend

Divisors = Callable[[Channels], Tensor]

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8)
_MARGINS = (1.0, 1.5, 3.0)  # by which a channel of an input may exceed what was seen
# The factor by which a layer's noise must fall to pay for one more operator, or for a copy of a tied weight.
_PRICE_OF_OPERATOR = 1.25
_PRICE_BEFORE_CONVOLUTION = 2.0  # which may do little more work than the operator
_PRICE_OF_SHIFTING_PIXELS = 8.0  # above the 4 that any picture gains in a symmetric format
_PRICE_OF_COPY = 2.0


class SmoothQuant(Balancing):
    """Unless it may `fold`, it changes nothing upstream of a layer's own input, and adds no bias."""

    name = "smoothquant"

    def __init__(self, *, centre: bool = True, fold: bool = True) -> None:
        super().__init__()
        self._centre, self._fold = centre, fold

    def axes(self, graph: Graph) -> dict[Variable, int]:
        inputs, outputs = self._quantizer_nodes(graph)
        axes = {node.output: layers[0].channel_axis for node, layers in inputs.items()}
        return axes | {node.output: layer.channel_axis for node, layer in outputs.items()}

    def balance(self, graph: Graph, profiles: dict[Variable, Channels], samples: Samples) -> bool:
        inputs, outputs = self._quantizer_nodes(graph)
        proposals = itertools.chain(
            *(output_scaling(node, layer, profiles) for node, layer in outputs.items()),
            *(self._proposals(node, layers, profiles) for node, layers in inputs.items()),
        )
        changed = False
        for transform in proposals:  # each is worked out once those before it are applied
            apply_transform(transform, profiles)
            changed = True
        make_room_for_biases(all_layers(graph))
        return changed

    def _quantizer_nodes(self, graph: Graph) -> tuple[dict[Operation, list[Layer]], dict[Operation, Layer]]:
        """Those before layers, and those after a convolution. An NPU has no room for the float operators."""
        if not self._fold:
            return _insertable(graph), {}
        if must_fold(graph):
            return _smoothable(graph, ("linear",)), {}
        if (plan := graph.plan) and plan.backend._prefers_integers:
            return {}, {}
        return _smoothable(graph, ("linear", "conv")), scalable_outputs(graph)

    def _proposals(
        self, node: Operation, layers: list[Layer], profiles: dict[Variable, Channels]
    ) -> Iterator[ChannelTransform]:
        if self._fold and not must_fold(node.graph):
            yield from outlier_copies(node, layers, profiles[node.output])
        source, channels, folds = node.inputs[0], profiles[node.output], self._fold and layers[0].kind == "linear"
        scalers, shifters = (scaling_writers(source), shifting_writers(source)) if folds else ([], [])
        centred, divisors = self._search(node, layers, channels, bool(scalers), bool(shifters))
        if centred:
            yield ChannelTransform(shifters, layers, [node], shifts=channels.middle)
            scalers = shifters  # a factor can go upstream only if the shift went there too
        if divisors:
            yield ChannelTransform(scalers, layers, [node], divisors=divisors(profiles[node.output]))

    def _search(
        self, node: Operation, layers: list[Layer], channels: Channels, folds_scale: bool, folds_shift: bool
    ) -> tuple[bool, Divisors | None]:
        """Whether to centre, and how to scale. Each half of the samples judges what the other would choose."""
        is_linear, is_raw, readers = layers[0].kind == "linear", _is_raw(node.inputs[0]), list(map(Reader, layers))
        energy = torch.stack([reader.energy for reader in readers]).sum(0)
        scale_price = 1.0 if folds_scale else _PRICE_OF_OPERATOR if is_linear else _PRICE_BEFORE_CONVOLUTION
        scale_price *= 1 if all(map(is_private, layers)) else _PRICE_OF_COPY
        shift_price = _PRICE_OF_OPERATOR if is_linear else _PRICE_OF_SHIFTING_PIXELS
        shift_price = 1.01 if folds_shift and _have_biases(layers) else shift_price

        def cost(centred: bool, scaling: Divisors | None, half: int) -> Tensor:
            shifted = channels.mapped(shifts=channels.half(half).middle) if centred else channels
            seen, unseen = shifted.half(half), shifted.half(1 - half)
            divisors = scaling(seen) if scaling else torch.ones_like(energy)
            noise = activation_noise(node, seen, unseen, energy, divisors)
            noise = noise + sum(reader.weight_noise(seen, divisors) for reader in readers)
            return noise * (scale_price if scaling else 1) * (shift_price if centred else 1)

        takes_shift = is_linear or (is_raw and all(map(_is_dense_and_unpadded, layers)))
        may_centre = self._centre and takes_shift and (self._fold or _have_biases(layers))
        scalings: list[Divisors | None] = [None, *(functools.partial(_smoothing, value) for value in _STRENGTHS)]
        scalings += [functools.partial(_units, margin) for margin in _MARGINS if is_raw]
        if must_fold(node.graph):
            may_centre = may_centre and folds_shift and _have_biases(layers)
            scalings = scalings if folds_scale and all(map(is_private, layers)) else [None]
        candidates = list(itertools.product((False, True) if may_centre else (False,), scalings))
        costs = torch.stack([cost(*candidate, 0) + cost(*candidate, 1) for candidate in candidates])
        return candidates[int(costs.argmin())]


def complete_smoothing(graph: Graph) -> None:
    """Add each step that a quantizer could have had, as a neutral one, so that any checkpoint fits."""
    graph._adopt(graph.plan)
    for node, layers in _insertable(graph).items():
        zeros = torch.zeros(node.output.shape[-1], device=graph.device)
        prepend("scale", zeros + 1, node, layers[0])
        if _have_biases(layers):
            prepend("shift", zeros, node, layers[0])


def _smoothing(strength: float, channels: Channels) -> Tensor:
    return channels.reach() ** strength


def _units(margin: float, channels: Channels) -> Tensor:
    """Each channel fills the range but for the margin, however small it is. One of zeros goes with the smallest."""
    reach = channels.reach(least=0.0)
    return (margin * reach).clamp(min=reach.where(reach > 0, 1).amin()).clamp(max=1)


def _insertable(graph: Graph) -> dict[Operation, list[Layer]]:
    """The quantizers that may get operations of their own before them."""
    return {} if must_fold(graph) else _smoothable(graph, ("linear",))


def _smoothable(graph: Graph, kinds: tuple[Kind, ...]) -> dict[Operation, list[Layer]]:
    nodes = [node for node in free_quantizer_nodes(graph) if is_uniform(node)]
    return {node: layers for node in nodes for kind in kinds if (layers := _readers(node, kind))}


def _readers(node: Operation, kind: Kind) -> list[Layer]:
    """The layers that read a quantizer, if they are all of one kind, and it does not end an integer kernel."""
    layers = [layer_of(op) for op in node.output.consumers]
    usable = [
        layer
        for layer in layers
        if layer and layer.kind == kind and layer.weight_quantizer and layer.op["weight"].sole_consumer
        and (layer.bias is None or (layer.bias_quantizer and layer.bias.sole_consumer))
    ]  # fmt: skip
    ends_kernel = (writer := node.inputs[0].producer) is not None and writer._choice.requantizes
    return usable if len(usable) == len(layers) and not node.output.is_output and not ends_kernel else []


def _is_raw(variable: Variable) -> bool:
    """Whether it holds channels of the model's inputs that no layer has mixed. They may come in any units."""
    if (op := variable.producer) is None:
        return not variable.is_constant
    sources = [source for source in op.inputs if source.is_tensor and not source.is_constant]
    return not layers_of(op) and (len(sources) == 1 or op.type in ("cat", "stack")) and any(map(_is_raw, sources))


def _is_dense_and_unpadded(convolution: Layer) -> bool:
    """Padding would not be shifted."""
    return convolution.groups == 1 and not any(convolution.op["padding"])


def _have_biases(layers: list[Layer]) -> bool:
    return all(layer.bias for layer in layers)
