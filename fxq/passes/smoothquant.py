"""Smoothing (Xiao et al., "SmoothQuant", ICML 2023) and centring (Wei et al., "Outlier Suppression+", EMNLP 2023).

A few channels of a transformer's activations are far larger than the rest, or far off zero. The input of a linear layer
becomes `(x - shift) / divisor` for each channel, and its weight and bias undo that. A convolution whose input comes
from a float operation takes the divisor alone, since its padding would not be shifted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxq.calibration.calibrator import free_sites, make_room_for_biases
from fxq.ir.graph import Graph
from fxq.ir.layers import Kind, Layer, all_layers, layer_of
from fxq.ir.views import Operation, Variable
from fxq.passes.balancing import Balancing
from fxq.passes.channels import (
    Channels,
    Reader,
    activation_noise,
    cover,
    is_private,
    is_uniform,
    scale_inputs,
    scale_outputs,
)
from fxq.passes.output_scaling import stretch, stretchable
from fxq.passes.protocol import Samples
from fxq.passes.splitting import split_outliers
from fxq.passes.weight_tying import untie
from fxq.planning.insertion import quantize_bias

_STRENGTHS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)
# The factor by which a layer's noise must fall to pay for one more operator, or for a copy of a tied weight.
_PRICE_OF_OPERATOR = 1.25
_PRICE_BEFORE_CONVOLUTION = 2.0  # which may do little more work than the operator
_PRICE_OF_COPY = 2.0


@dataclass(frozen=True)
class _Producer:
    """How the operations upstream can absorb a factor, or an offset, on each channel of a tensor."""

    scale: Callable[[Tensor], None] | None = None
    offset: Callable[[Tensor], None] | None = None


class SmoothQuant(Balancing):
    """Unless it may `fold`, it changes nothing upstream of a layer's own input, and adds no bias."""

    name = "smoothquant"

    def __init__(self, *, centre: bool = True, fold: bool = True) -> None:
        super().__init__()
        self._centre, self._fold = centre, fold

    def axes(self, graph: Graph) -> dict[Variable, int]:
        sites, outputs = _sites(graph, self._fold)
        axes = {site.output: layers[0].channel_axis for site, layers in sites.items()}
        return axes | {site.output: layer.channel_axis for site, layer in outputs.items()}

    def balance(self, graph: Graph, channels: dict[Variable, Channels], samples: Samples) -> bool:
        sites, outputs = _sites(graph, self._fold)
        for site, layer in outputs.items():
            stretch(site, layer, channels[site.output])
        changed = [bool(outputs)]
        for site, layers in sites.items():
            own = channels[site.output]
            if split := self._fold and split_outliers(site, layers, own):
                widened, divisors = split
                _divide(site, layers, _producer_of(site.inputs[0]), divisors)
                cover(site, own := widened.mapped(divisors))
            changed += [bool(split), _smooth_site(site, layers, own, self._centre, self._fold)]
        make_room_for_biases(all_layers(graph))
        return any(changed)


def smoothing_steps(site: Operation | None) -> dict[str, Operation]:
    """What smoothing put before a quantizer, in order and by type: a "sub" or a "mul"; or rotation's "matmul"."""
    steps: dict[str, Operation] = {}
    op = site.inputs[0].producer if site and site.quantizer else None
    while op and op._origin.get("smooths"):
        steps, op = {op.type: op, **steps}, op.inputs[0].producer
    return steps


def complete_smoothing(graph: Graph) -> None:
    """Add each step that a site could have had, as a neutral one, so that a checkpoint fits whatever the batches."""
    graph._adopt(graph.plan)
    for site, layers in _smoothable(graph, ("linear",)).items():
        steps, width = smoothing_steps(site), site.output.shape[-1]
        scaling = steps.get("mul") or _insert(site, "mul", torch.ones(width))
        if "sub" not in steps and _have_biases(layers):
            _insert(scaling, "sub", torch.zeros(width))


def _sites(graph: Graph, fold: bool) -> tuple[dict[Operation, list[Layer]], dict[Operation, Layer]]:
    """Those before layers, and those after a convolution. An NPU has no room for the float operators that they take."""
    if fold and (plan := graph.plan) and plan.backend._prefers_integers:
        return {}, {}
    return _smoothable(graph, ("linear", "conv") if fold else ("linear",)), stretchable(graph) if fold else {}


def _smoothable(graph: Graph, kinds: tuple[Kind, ...]) -> dict[Operation, list[Layer]]:
    sites = [site for site in free_sites(graph) if is_uniform(site)]
    return {site: layers for site in sites for kind in kinds if (layers := _readers(site, kind))}


def _readers(site: Operation, kind: Kind) -> list[Layer]:
    """The layers that read a quantizer, if they are all of one kind, and it does not end an integer kernel."""
    layers = [layer_of(op) for op in site.output.consumers]
    usable = [
        layer
        for layer in layers
        if layer and layer.kind == kind and layer.weight_quantizer and layer.op["weight"].sole_consumer
        and (layer.bias is None or (layer.bias_quantizer and layer.bias.sole_consumer))
        and (kind == "linear" or site.inputs[0].producer)  # pixels are alike, and not worth a pass
    ]  # fmt: skip
    ends_kernel = (writer := site.inputs[0].producer) is not None and writer._choice.requantizes
    return usable if len(usable) == len(layers) and not site.output.is_output and not ends_kernel else []


def _smooth_site(site: Operation, layers: list[Layer], channels: Channels, centre: bool, fold: bool) -> bool:
    is_linear, readers = layers[0].kind == "linear", [Reader(layer) for layer in layers]
    producer = _producer_of(site.inputs[0]) if fold and is_linear else _Producer()
    centre = centre and is_linear and (fold or _have_biases(layers))
    energy = torch.stack([reader.energy for reader in readers]).sum(0)
    scale_price = 1.0 if producer.scale else _PRICE_OF_OPERATOR if is_linear else _PRICE_BEFORE_CONVOLUTION
    scale_price *= 1 if all(map(is_private, layers)) else _PRICE_OF_COPY
    shift_price = 1.01 if producer.offset and _have_biases(layers) else _PRICE_OF_OPERATOR

    def cost(centred: bool, strength: float, half: int) -> Tensor:
        shifted = channels.mapped(shifts=channels.half(half).middle) if centred else channels
        seen, unseen = shifted.half(half), shifted.half(1 - half)
        divisors = seen.reach() ** strength
        noise = activation_noise(site, seen, unseen, energy, divisors) + sum(
            r.weight_noise(seen, divisors) for r in readers
        )
        return noise * (scale_price if strength else 1) * (shift_price if centred else 1)

    candidates = [(centred, strength) for centred in ((False, True) if centre else (False,)) for strength in _STRENGTHS]
    costs = torch.stack([cost(*candidate, 0) + cost(*candidate, 1) for candidate in candidates])
    centred, strength = candidates[int(costs.argmin())]
    if centred:
        _shift(site, layers, producer, channels.middle)
        channels = channels.mapped(shifts=channels.middle)
    if strength:
        divisors = channels.reach() ** strength
        # A factor can go upstream only if the shift went there too.
        _divide(site, layers, producer if producer.offset or not centred else _Producer(), divisors)
        channels = channels.mapped(divisors)
    if centred or strength:
        cover(site, channels)
    return centred or strength > 0


def _have_biases(layers: list[Layer]) -> bool:
    return all(layer.bias for layer in layers)


def _shift(site: Operation, layers: list[Layer], producer: _Producer, shifts: Tensor) -> None:
    if producer.offset:
        producer.offset(-shifts)
    else:
        _insert(site, "sub", shifts)
    for layer in layers:
        if layer.bias is None:
            zeros = layer.op.graph.add_constant(f"{layer.name}.bias", shifts.new_zeros(layer.channels))
            quantize_bias(layer, zeros, layer.op._choice.bias_bits)
        layer.bias.value = layer.bias.value + layer.weight.value @ shifts  # type: ignore[union-attr]


def _divide(site: Operation, layers: list[Layer], producer: _Producer, divisors: Tensor) -> None:
    if producer.scale:
        producer.scale(1 / divisors)
    else:
        _insert(site, "mul", 1 / divisors.view(-1, *[1] * (-1 - layers[0].channel_axis)))
    for layer in layers:
        if not layer.weight.sole_consumer:  # tied to an embedding, which must stay as it is
            untie(layer)
        scale_inputs(layer, divisors)


def _insert(before: Operation, type: str, vector: Tensor) -> Operation:
    op = before.graph.add_operation(type, [before.inputs[0], vector], name=f"smooth_{type}")
    op._origin.update({"module": before.output.consumers[0].module, "smooths": True})
    before.set_input(0, op.output)
    return op


def _producer_of(variable: Variable) -> _Producer:
    op = variable.producer
    if op is None or not variable.sole_consumer:
        return _Producer()
    if op.type == "layer_norm" and len(op["normalized_shape"]) == 1 and _is_own_vector(op["weight"], variable):
        bias = op["bias"] if _is_own_vector(op["bias"], variable) else None
        if bias or op["bias"] is None:
            return _Producer(lambda factors: _multiply(factors, op["weight"], bias), _adder(bias))
    if op.type == "rms_norm" and _is_own_vector(op["weight"], variable):
        return _Producer(lambda factors: _multiply(factors, op["weight"]))
    if (layer := layer_of(op)) and layer.kind == "linear" and is_private(layer):
        return _Producer(lambda factors: scale_outputs(layer, factors), _adder(layer.bias))
    if op.type in ("relu", "leaky_relu"):
        return _Producer(_producer_of(op.inputs[0]).scale)
    if op.type == "mul" and len(set(op.inputs)) == 2:  # the weight of an RMSNorm, or one branch of a gated unit
        for factor in op.inputs:
            if _is_own_vector(factor, variable):
                return _Producer(lambda factors, own=factor: _multiply(factors, own))  # type: ignore[misc]
            if factor.shape == variable.shape and (scale := _producer_of(factor).scale):
                return _Producer(scale)
    if op.type == "reshape" and op.inputs[0].shape[-1:] == variable.shape[-1:]:
        return _producer_of(op.inputs[0])
    values = _attention_values(variable)
    return _Producer(_producer_of(values).scale) if values else _Producer()


def _attention_values(merged: Variable) -> Variable | None:
    """The values of the attention whose heads are joined in `merged`. Attention mixes positions, never channels."""
    path = [merged]
    for type in ("reshape", "transpose", "scaled_dot_product_attention", "transpose", "reshape"):
        op = path[-1].producer
        while op and op.type == "reshape" and op.output.sole_consumer and op.inputs[0].shape == op.output.shape:
            op = op.inputs[0].producer
        if not (op and op.type == type and op.output.sole_consumer):
            return None
        if type == "transpose" and (len(op.output.shape), {op["dim0"] % 4, op["dim1"] % 4}) != (4, {1, 2}):
            return None
        path.append(op["value"] if type == "scaled_dot_product_attention" else op.inputs[0])
        if op.inputs.count(path[-1]) > 1:
            return None
    _, joined, _, _, split, values = path
    same_heads = (
        joined.shape[2:] == split.shape[2:] and math.prod(split.shape[2:]) == merged.shape[-1] == values.shape[-1]
    )
    return values if same_heads else None


def _is_own_vector(parameter: Variable | None, scaled: Variable) -> bool:
    return (
        parameter is not None
        and parameter.is_parameter
        and parameter.shape == scaled.shape[-1:]
        and bool(parameter.sole_consumer)
    )


def _multiply(factors: Tensor, *parameters: Variable | None) -> None:
    for parameter in filter(None, parameters):
        parameter.value = parameter.value * factors


def _adder(parameter: Variable | None) -> Callable[[Tensor], None] | None:
    return (lambda offsets: parameter.graph._assign({parameter: parameter.value + offsets})) if parameter else None
