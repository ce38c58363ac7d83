"""Rounding with error feedback (Frantar et al., "GPTQ", ICLR 2023), for linear layers and convolutions.

Inputs are rounded one after another, and the error of each is made up for by those still to come, as far as they are
correlated. This is the form of Chee et al. ("QuIP", NeurIPS 2023), which needs one Cholesky factor and no inverse.
In sequence, each layer aims at the float output from its quantized input (Li et al., "GPTAQ", ICML 2025).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fxq._support.progress import track
from fxq.calibration.calibrator import fit_weight, make_room_for_biases
from fxq.calibration.feeds import Feed
from fxq.calibration.ranges import weight_range
from fxq.calibration.running import Runner, Watcher, full_precision, release_weights
from fxq.calibration.sample import sample_from
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Variable
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import WeightQuantizer
from fxq.refine.covariance import Covariance
from fxq.refine.lockstep import Lockstep, steps_of

_DAMPING = 0.01
_PANEL = 64
_PLENTY_FOR_AN_INPUT = 64  # rows
_DOUBT, _DOUBT_OF_DRIFT, _DOUBT_OF_QUIET = 0.1, 4.0, 2.0
# With fewer inputs, as in a depthwise filter, feedback has little to work with. It is then run on many scales, of
# which one happens to fit each channel far better than the rest.
_FEWEST_FOR_FEEDBACK_ALONE = 64
_MOST_FOR_SEVERAL_SWEEPS = 2400  # inputs
# The widest covariance, and the rows that it is measured from. At 8 bits, weights cause only part of the error.
_THOROUGH, _QUICK = (4608, 32768), (800, 6144)


def round_with_feedback(graph: Graph, batches: Iterable[Any], *, sequential: bool = False) -> bool:
    """Choose each weight's code so that the layer's output, not the weight, stays nearest to float.

    Returns whether anything changed. The float weights are kept.

    Args:
        sequential: each layer also makes up for the errors of those before it. This holds one layer's inputs for all
            samples at once.
    """
    feeds = sample_from(graph, batches)
    if not sequential:
        return round_while_watching(graph, feeds, {})
    users = _users_of_weights(graph)
    return _round_all(graph, users, _covariances_in_sequence(graph, feeds, users))


def round_while_watching(graph: Graph, feeds: list[Feed], guests: Mapping[Variable, Watcher]) -> bool:
    """Round after one float pass, which `guests` watch too."""
    users = _users_of_weights(graph)
    return _round_all(graph, users, _covariances(graph, feeds, users, guests))


def _users_of_weights(graph: Graph) -> list[list[Layer]]:
    users: dict[WeightQuantizer, list[Layer]] = defaultdict(list)
    for layer in all_layers(graph):
        if layer.kind in ("conv", "linear") and layer.weight_quantizer and is_worth_rounding(layer):
            users[layer.weight_quantizer].append(layer)
    return list(users.values())


def _round_all(graph: Graph, users: list[list[Layer]], covariances: Iterator[Covariance]) -> bool:
    with full_precision(graph.device):
        for layers in track(users, "Rounding weights"):
            _round(layers, next(covariances))
    return bool(users)


def is_worth_rounding(layer: Layer) -> bool:
    """A weight that is tied to an embedding keeps the table's codes, so that the file holds them once."""
    is_tied = any(op.type == "embedding" for site in layer.weight.consumers for op in site.children)
    format = layer.weight_quantizer.format  # type: ignore[union-attr]
    return not is_tied and format.bits <= 8 and not format.exponent_bits


def _empty_covariance(layer: Layer, feeds: list[Feed]) -> Covariance:
    widest, rows = _THOROUGH if layer.weight_quantizer.format.bits < 8 else _QUICK  # type: ignore[union-attr]
    rows = min(rows, _PLENTY_FOR_AN_INPUT * math.prod(layer.weight.shape[1:]))
    return Covariance(layer, widest, math.ceil(rows / len(feeds)))


def _covariances(
    graph: Graph, feeds: list[Feed], users: list[list[Layer]], guests: Mapping[Variable, Watcher]
) -> Iterator[Covariance]:
    """One for each weight. Linear layers with one input, such as query, key and value, share theirs."""
    shared: dict[object, Covariance] = {}
    readers: dict[Variable, dict[Covariance, Layer]] = defaultdict(dict)
    found = []
    for layers in users:
        is_narrow = layers[0].weight_quantizer.format.bits < 8  # type: ignore[union-attr]
        key = (is_narrow, *(layer.input if layer.kind == "linear" else layer.op for layer in layers))
        if key not in shared:
            shared[key] = _empty_covariance(layers[0], feeds)
        found.append(shared[key])
        for layer in layers:
            readers[layer.input][shared[key]] = layer

    def watcher(variable: Variable) -> Watcher:
        def watch(values: Tensor, feed: Feed) -> None:
            for covariance, layer in readers[variable].items():
                covariance.update(layer, values, feed)

        return watch

    run = Runner(graph, {variable: watcher(variable) for variable in readers})
    for feed in track(feeds if users or guests else (), "Measuring covariances"):
        run(feed, guests)
    for covariance in shared.values():
        covariance.finish()
    return iter(found)


def _covariances_in_sequence(graph: Graph, feeds: list[Feed], users: list[list[Layer]]) -> Iterator[Covariance]:
    """Each is measured only when it is asked for, with the weights before it as they are by then."""
    steps, done = steps_of(graph), 0
    reference, quantized = (Lockstep(graph, feeds, quantized=acts) for acts in (False, True))
    for layer, *_ in users:
        nodes = steps[done : (done := steps.index(layer.op._node, done))]
        reference.advance(nodes)
        quantized.advance(nodes)
        covariance, source = _empty_covariance(layer, feeds), layer.input._node
        for actual, wanted, feed in zip(quantized.values, reference.values, quantized.feeds, strict=True):
            covariance.update(layer, actual[source], feed, wanted[source])
        covariance.finish()
        yield covariance
        rounded = layer.weight_quantizer(layer.weight.value)  # type: ignore[misc]
        release_weights(graph)
        for values in quantized.values:
            values[layer.op["weight"]._node] = rounded


def _round(layers: list[Layer], covariance: Covariance) -> None:
    quantizer, weight, groups = layers[0].weight_quantizer, layers[0].weight.value, layers[0].groups
    assert quantizer is not None
    format, is_small = quantizer.format, covariance.inputs < _FEWEST_FOR_FEEDBACK_ALONE
    power = covariance.moments.diagonal(dim1=1, dim2=2)
    if format.bits < 8:
        importance = (
            covariance.from_blocks(power.unsqueeze(1)).expand(-1, len(weight) // groups, -1).reshape(weight.shape)
        )
        quantizer.set_range(
            *weight_range(quantizer.grouped(weight), format, clip=True, importance=quantizer.grouped(importance))
        )
    elif not (quantizer.paired or is_small) and layers[0].op._node.meta.get("may_saturate"):
        quantizer.paired = True  # for the faster kernel; feedback wins back the bit that this costs
        fit_weight(layers[0], clip=False)
    make_room_for_biases(layers)

    order = power.argsort(1, descending=True)  # the inputs that matter most go first, with the most left to help them

    def columns(tensor: Tensor) -> Tensor:
        """(blocks, inputs, outputs), in that order."""
        blocks = covariance.in_blocks(tensor.expand(weight.shape).reshape(groups, -1, covariance.inputs)).mT
        return blocks[torch.arange(len(order), device=order.device)[:, None], order]

    weights, offsets, feedback = (
        columns(_compensated(weight, covariance)),
        columns(quantizer.grid()[1]),
        _feedback(covariance, order),
    )
    lowest, highest = format.lowest - offsets, format.highest - offsets

    def steps() -> Tensor:
        return columns(quantizer.grid()[0]).clamp_(min=torch.finfo(torch.float32).tiny)

    if (gains := _gains_to_try(format, covariance.inputs, weight.device)) is not None:
        tried, low, high = (tensor.repeat(1, 1, len(gains)) for tensor in (weights, lowest, highest))
        scales = (steps().unsqueeze(2) * gains[:, None]).flatten(2)
        errors = tried - _sweep(tried, scales, low, high, feedback) * scales
        noise = (errors * (_reordered(covariance, order) @ errors)).sum(1).unflatten(1, (len(gains), -1))
        quantizer.scale = quantizer.scale * gains[noise.argmin(1)].view_as(quantizer.scale)
        make_room_for_biases(layers)
    codes = _sweep(weights, steps(), lowest, highest, feedback)
    unsorted = torch.empty_like(codes).scatter_(1, order.unsqueeze(2).expand_as(codes), codes + offsets)
    quantizer.set_codes(weight, covariance.from_blocks(unsorted.mT).reshape(weight.shape))


def _gains_to_try(format: Format, inputs: int, device: torch.device) -> Tensor | None:
    """Factors on each channel's scale, of which the best is known only after feedback."""
    if format.granularity != "channel" or format.power_of_two or inputs > _MOST_FOR_SEVERAL_SWEEPS:
        return None
    if inputs < _FEWEST_FOR_FEEDBACK_ALONE:
        return torch.linspace(*((0.8, 1.5, 64) if format.bits < 8 else (1.0, 1.08, 24)), device=device)
    return torch.linspace(0.85, 1.35, 6, device=device) if format.bits < 8 else None


def _compensated(weight: Tensor, covariance: Covariance) -> Tensor:
    """The weight that gives the float output from the quantized input, by ridge regression."""
    if covariance.drift is None:
        return weight
    factor, failed = _damped_factor(covariance.moments.clone(), _DOUBT_OF_DRIFT, covariance.rows)
    change = torch.cholesky_solve(covariance.drift, factor).where(~failed, 0)
    return weight + covariance.from_blocks(change.mT).reshape(weight.shape)


def _damped_factor(moments: Tensor, doubt: float, rows: int) -> tuple[Tensor, Tensor]:
    """The Cholesky factors, and where there is none. This overwrites `moments`."""
    power = moments.diagonal(dim1=1, dim2=2)
    # The fewer rows were seen for each input, the less the correlations are to be trusted, and the likelier it is that
    # an input only seemed quiet. The median tells how loud it may be, since outliers set the mean.
    scarcity, typical = moments.shape[1] / max(1, rows), power.quantile(0.5, dim=1, keepdim=True)
    power += scarcity * (doubt * power + _DOUBT_OF_QUIET * min(scarcity, 1) * typical) + _DAMPING * power.mean(
        1, keepdim=True
    )
    power += torch.finfo(torch.float32).tiny ** 0.5
    factor, failures = torch.linalg.cholesky_ex(moments)
    return factor, failures[:, None, None] != 0


def _reordered(covariance: Covariance, order: Tensor) -> Tensor:
    block = torch.arange(len(order), device=order.device)[:, None, None]
    return covariance.moments[block, order[:, :, None], order[:, None, :]]


def _feedback(covariance: Covariance, order: Tensor) -> Tensor:
    """Element (j, i), for i before j: the share of the error of input i that input j takes on."""
    factor, failed = _damped_factor(_reordered(covariance, order.flip(1)), _DOUBT, covariance.rows)
    shares = (factor / factor.diagonal(dim1=1, dim2=2).unsqueeze(1)).flip(1, 2).mT
    return shares.where(~failed, 0).contiguous()


def _sweep(weights: Tensor, steps: Tensor, lowest: Tensor, highest: Tensor, feedback: Tensor) -> Tensor:
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    rows = [tensor.split(1, dim=1) for tensor in (weights, steps, lowest, highest, codes, errors)]
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        # What earlier panels pass on is one matrix product; only within a panel is the work sequential.
        targets = torch.baddbmm(weights[:, panel], feedback[:, panel, :start], errors[:, :start])
        for index, target in enumerate(targets.split(1, dim=1), start):
            weight, step, low, high, code, error = (row[index] for row in rows)
            wanted = torch.baddbmm(target, feedback[:, index : index + 1, start:index], errors[:, start:index])
            torch.clamp(wanted.div_(step).round_(), low, high, out=code)
            torch.addcmul(weight, code, step, value=-1, out=error)
    return codes
