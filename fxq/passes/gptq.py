"""Rounding with error feedback (Frantar et al., "GPTQ", ICLR 2023), for linear layers and convolutions.

Inputs are rounded one after another, and the error of each is made up for by those still to come, as far as they are
correlated. This is the form of Chee et al. ("QuIP", NeurIPS 2023), which needs one Cholesky factor and no inverse.
In sequence, each layer aims at the float output from its quantized input (Li et al., "GPTAQ", ICML 2025).
Inputs that share a scale go together, and the scale is chosen when their turn comes, for the values they have by then.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fxq._support.deferred import loaded
from fxq._support.memory import Rows, in_rows
from fxq._support.precision import full_precision
from fxq._support.progress import track
from fxq.calibration.calibrator import fit_weight, make_room_for_biases
from fxq.calibration.ranges import weight_range
from fxq.execution.blocks import blocks_of
from fxq.execution.executor import together
from fxq.execution.frontier import Frontier
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.block_search import fit_blocks
from fxq.numerics.formats import Format, weight_scale
from fxq.numerics.quantizers import WeightQuantizer
from fxq.passes.covariance import Covariance
from fxq.passes.protocol import Pass, Progress, Samples
from fxq.passes.symmetric_blocks import fit_symmetric, packed_weights, suits_symmetric

# From a run of inputs and their present values, to their scales and the least and greatest steps from the zero point.
Levels = Callable[[slice, Tensor], tuple[Tensor, Tensor, Tensor]]

_DAMPING = 0.01
_PANEL = 64
_PLENTY_FOR_AN_INPUT = 64  # rows
# How far to damp a covariance whose rows are scarce: for feedback, for regression, and for inputs that seemed quiet.
_SHRINKAGE, _RIDGE, _VARIANCE_FLOOR = 0.1, 4.0, 2.0
# With fewer inputs, as in a depthwise filter, feedback has little to work with. It is then run on many scales, of
# which one happens to fit each channel far better than the rest.
_FEWEST_FOR_FEEDBACK_ALONE = 64

# Budgets. Factoring a covariance takes about the cube of its width in products, and a layer that is too wide is cut
# into independent blocks. At 8 bits, weights cause only part of the error, and get less.
_PRODUCTS_TO_FACTOR, _PRODUCTS_TO_FACTOR_AT_8_BITS = 1 << 37, 1 << 29
_MOST_WEIGHTS_AT_8_BITS = 1 << 26  # only a language model's head has more
_MOST_WEIGHTS_AT_ONCE = 1 << 22  # rounding takes several copies
_ROWS, _ROWS_AT_8_BITS = 32768, 6144
_PATCHES_AT_8_BITS = 3072  # they are slow to gather, and more have shown no gain
_VALUES_GATHERED_AT_8_BITS = 1 << 24  # for each layer; a wide depthwise one would take longer than the model's run
_PRODUCTS_TO_TRY_SCALES = 1 << 34  # for each layer
_BYTES_MEASURED_TOGETHER = 32 << 20  # blocks with smaller covariances share one stretch of the run


class Gptq(Pass):
    name = "gptq"

    def __init__(self, *, shares_run_with: Pass | None = None) -> None:
        self._shares_run_with = shares_run_with

    def applies(self, progress: Progress) -> bool:
        """Making up for earlier layers shrinks the signal. A transformer's norms restore it, but a CNN has none."""
        layers = all_layers(progress.calibrated)
        return not progress.is_narrow or any(layer.kind == "conv" and layer.weight_quantizer for layer in layers)

    def apply(self, graph: Graph, samples: Samples) -> bool:
        users = _users_of_weights(graph)
        return _round_all(graph, users, _covariances(graph, samples, users), symmetric=set())


class SequentialGptq(Pass):
    """With `symmetric_blocks`, those of a language model do without zero points where they can."""

    name = "sequential-gptq"

    def __init__(self, *, symmetric_blocks: bool = False) -> None:
        self._symmetric_blocks = symmetric_blocks

    def applies(self, progress: Progress) -> bool:
        return progress.is_narrow

    def apply(self, graph: Graph, samples: Samples) -> bool:
        users, symmetric = _users_of_weights(graph), packed_weights(graph) if self._symmetric_blocks else set()
        return _round_all(graph, users, _covariances_in_sequence(graph, samples, users), symmetric)


def _round_all(
    graph: Graph, users: list[list[Layer]], covariances: Iterator[Covariance], symmetric: set[WeightQuantizer]
) -> bool:
    with full_precision(graph.device):
        for layers, covariance in zip(track(users, "Rounding weights"), covariances, strict=True):
            if _block(layers[0]):
                _round_blocks(layers[0], covariance, symmetric=layers[0].weight_quantizer in symmetric)
            else:
                _round(layers, covariance)
    return bool(users)


def _users_of_weights(graph: Graph) -> list[list[Layer]]:
    users: dict[WeightQuantizer, list[Layer]] = defaultdict(list)
    for layer in all_layers(graph):
        if layer.kind in ("conv", "linear") and layer.weight_quantizer and is_worth_rounding(layer):
            users[layer.weight_quantizer].append(layer)
    return list(users.values())


def is_worth_rounding(layer: Layer) -> bool:
    """A weight that is tied to an embedding keeps the table's codes, so that the file holds them once."""
    is_tied = any(other.kind == "embedding" for other in layer.tied)
    format = layer.weight_quantizer.format  # type: ignore[union-attr]
    is_vast = format.bits == 8 and math.prod(layer.weight.shape) > _MOST_WEIGHTS_AT_8_BITS
    return not (is_tied or is_vast or layer.is_helper) and (format.bits < 8 or format.element.integer_bits == 8)


def _inputs(layer: Layer) -> int:
    return math.prod(layer.weight.shape[1:])


def _is_narrow(layer: Layer) -> bool:
    return layer.weight_quantizer.format.bits < 8  # type: ignore[union-attr]


def _block(layer: Layer) -> int | None:
    """How many inputs share a scale that is chosen along with their codes."""
    block = layer.weight_quantizer.format.block  # type: ignore[union-attr]
    return min(block, _inputs(layer)) if block and _is_narrow(layer) else None


def _widest(layer: Layer) -> int:
    return int(math.cbrt(_PRODUCTS_TO_FACTOR if _is_narrow(layer) else _PRODUCTS_TO_FACTOR_AT_8_BITS))


def _empty_covariance(layer: Layer, batches: int) -> Covariance:
    at_8_bits = _PATCHES_AT_8_BITS if layer.kind == "conv" else _ROWS_AT_8_BITS
    rows = min(_ROWS if _is_narrow(layer) else at_8_bits, _PLENTY_FOR_AN_INPUT * _inputs(layer))
    if layer.is_depthwise and not _is_narrow(layer):
        rows = min(rows, _VALUES_GATHERED_AT_8_BITS // (layer.groups * _inputs(layer)))
    return Covariance(layer, _widest(layer), math.ceil(rows / batches), _block(layer) or 1)


def _covariances(graph: Graph, samples: Samples, users: list[list[Layer]]) -> Iterator[Covariance]:
    """One for each weight, a block at a time. Linear layers with one input, such as query and key, share theirs."""
    frontier = Frontier(graph, samples, observers=samples._observers)
    for group in _by_block(graph, users):
        keys = list(map(_source, group))
        distinct = dict(zip(keys, group, strict=True))
        shared = {key: _empty_covariance(layers[0], len(samples)) for key, layers in distinct.items()}
        observers = [
            {layer.input: functools.partial(shared[key].update, layer) for layer in layers}
            for key, layers in distinct.items()
        ]
        frontier.run_until(max(layer.op for layers in group for layer in layers), together(*observers))
        for covariance in shared.values():
            covariance.finish()
        yield from (shared[key] for key in keys)
    for _ in frontier.finish() if samples._observers else ():
        pass


def _source(layers: list[Layer]) -> tuple[object, ...]:
    """Weights with the same one can share a covariance."""
    inputs = (layer.input if layer.kind == "linear" else layer.op for layer in layers)
    return _is_narrow(layers[0]), _block(layers[0]), *inputs


def _by_block(graph: Graph, users: list[list[Layer]]) -> Iterator[list[list[Layer]]]:
    """A weight that several blocks read holds them together."""
    waiting = {layers[0]: layers for layers in users}
    group: list[list[Layer]] = []
    for block in blocks_of(graph):
        group += [waiting.pop(layer) for layer in block.layers if layer in waiting]
        size = sum(4 * first.groups * _inputs(first) * min(_inputs(first), _widest(first)) for first, *_ in group)
        if size >= _BYTES_MEASURED_TOGETHER and not any(block.steps[-1] < layers[-1].op for layers in group):
            yield group
            group = []
    if group:
        yield group


def _covariances_in_sequence(graph: Graph, samples: Samples, users: list[list[Layer]]) -> Iterator[Covariance]:
    """Each is measured only when it is asked for, with the weights before it as they are by then."""
    reference, quantized = (Frontier(graph, samples, quantized=acts) for acts in (False, True))
    for layer, *_ in users:
        reference.run_until(layer.op)
        quantized.run_until(layer.op)
        covariance = _empty_covariance(layer, len(samples))
        for (actual, batch), (wanted, _) in zip(quantized.read(layer.input), reference.read(layer.input), strict=True):
            # Where a router picks the rows, the quantized model may have picked others.
            covariance.update(layer, actual, batch, wanted if None not in layer.input.shape else None)
        covariance.finish()
        yield covariance
        quantized.refresh(layer.op["weight"].producer)


def _round(layers: list[Layer], covariance: Covariance) -> None:
    """With scales that are chosen beforehand."""
    quantizer, weight = layers[0].weight_quantizer, layers[0].weight.value
    assert quantizer is not None
    format, is_small = _to_nearest(quantizer.format), covariance.inputs < _FEWEST_FOR_FEEDBACK_ALONE
    power = covariance.moments.diagonal(dim1=1, dim2=2)
    order = power.argsort(1, descending=True)  # the inputs that matter most go first, with the most left to help them
    feedback, _ = _feedback(covariance, order)
    if format.bits < 8:
        _clip(quantizer, weight, covariance.from_blocks(power[:, None]))
    elif not (quantizer.paired or is_small) and layers[0].op._choice.saturates:
        quantizer.paired = True  # for the faster kernel; feedback wins back the bit that this costs
        fit_weight(layers[0], clip=False)
    make_room_for_biases(layers)
    wanted = _compensated(weight, covariance)

    def problem(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The weights of some output channels, their scales and their zero points."""
        weights, columns = wanted[rows], functools.partial(_columns, covariance, order)
        scales, zero_points = (
            columns(grid.expand_as(weights)) if format.block else _for_each_output(grid, weights, covariance)
            for grid in quantizer.broadcast_scales(rows)
        )
        return columns(weights), scales.where(scales != 0, 1), zero_points  # the padding has none

    if (span := _gains(layers[0])) and _may_try_gains(layers[0]):
        (weights, scales, zero_points), gains = problem(...), torch.linspace(*span, device=weight.device)
        tried, zero_points = (tensor.repeat(1, 1, len(gains)) for tensor in (weights, zero_points))
        scales = (scales.unsqueeze(2) * gains[:, None]).flatten(2)
        errors = tried - _sweep(tried, feedback, format, _fixed(format, scales, zero_points)) * scales
        noise = (errors * (_reordered(covariance, order) @ errors)).sum(1).unflatten(1, (len(gains), -1))
        quantizer.scale = quantizer.scale * gains[noise.argmin(1)].view_as(quantizer.scale)
        make_room_for_biases(layers)
    codes = torch.empty(weight.shape, dtype=torch.float16, device=weight.device)  # which holds them all
    for rows in in_rows(weight, _MOST_WEIGHTS_AT_ONCE) if layers[0].groups == 1 else [...]:
        weights, scales, zero_points = problem(rows)
        steps = _sweep(weights, feedback, format, _fixed(format, scales, zero_points))
        codes[rows] = _as_rows(covariance, order, steps.add_(zero_points)).reshape_as(codes[rows])
    quantizer.set_codes(weight, codes)


def _round_blocks(layer: Layer, covariance: Covariance, *, symmetric: bool) -> None:
    """Blocks go by their input that matters most, and so do the inputs within each."""
    quantizer, weight, size = layer.weight_quantizer, layer.weight.value, covariance.unit
    assert quantizer is not None
    format = _to_nearest(quantizer.format)
    power = covariance.moments.diagonal(dim1=1, dim2=2).unflatten(1, (-1, size))
    block_order = power.amax(2).argsort(1, descending=True)
    order = power.argsort(2, descending=True).take_along_dim(block_order[..., None], 1)
    order = order.add_(size * block_order[..., None]).flatten(1)
    weights = _columns(covariance, order, _compensated(weight, covariance))
    feedback, left_over = _feedback(covariance, order)
    symmetric = symmetric and suits_symmetric(weights.view(-1, size, len(weight)), format, left_over.view(-1, 1, size))
    scales, zero_points = weights.new_empty(2, *block_order.shape, len(weight))

    def levels(inputs: slice, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, zero_point, _ = (fit_symmetric if symmetric else fit_blocks)(values, format, left_over[:, None, inputs])
        scales[:, inputs.start // size], zero_points[:, inputs.start // size] = scale[:, 0], zero_point[:, 0]
        return scale, format.lowest - zero_point, format.highest - zero_point

    def for_each_block(chosen: Tensor) -> Tensor:
        return _unsorted(chosen, block_order).flatten(0, 1)[: quantizer.scale.shape[1]].T.contiguous()

    codes = _sweep(weights, feedback, format, levels, size)
    del weights, feedback
    codes.unflatten(1, (-1, size)).add_(zero_points.unsqueeze(2))
    # A tensor scale follows from all the blocks, so only now are their scales final.
    quantizer.scale, quantizer.zero_point = weight_scale(format, for_each_block(scales)), for_each_block(zero_points)
    quantizer.set_codes(weight, _as_rows(covariance, order, codes).reshape(weight.shape))


def _to_nearest(format: Format) -> Format:
    """A weight's codes are stored, so they need not be rounded as the chip would."""
    return dataclasses.replace(format, rounding="half_even")


def _columns(covariance: Covariance, order: Tensor, weight: Tensor) -> Tensor:
    """As (parts of the covariance, inputs in that order, outputs)."""
    parts = covariance.in_blocks(weight.reshape(covariance.groups, -1, covariance.inputs)).mT
    return parts[torch.arange(len(order), device=order.device)[:, None], order]


def _for_each_output(grid: Tensor, weight: Tensor, covariance: Covariance) -> Tensor:
    """Scales or zero points that all inputs share, to broadcast against `_columns`."""
    return grid.flatten().expand(len(weight)).reshape(covariance.groups, 1, -1).repeat_interleave(covariance.blocks, 0)


def _as_rows(covariance: Covariance, order: Tensor, columns: Tensor) -> Tensor:
    return covariance.from_blocks(_unsorted(columns, order).mT)


def _unsorted(columns: Tensor, order: Tensor) -> Tensor:
    return columns[torch.arange(len(order), device=order.device)[:, None], order.argsort(1)]


def _clip(quantizer: WeightQuantizer, weight: Tensor, power: Tensor) -> None:
    """`power` is that of each group's inputs."""
    importance = quantizer.grouped(power.expand(-1, len(weight) // len(power), -1).reshape(weight.shape))
    quantizer.set_range(*weight_range(quantizer.grouped(weight), quantizer.format, clip=True, importance=importance))


def _gains(layer: Layer) -> tuple[float, float, int] | None:
    """From, to and how many: factors on each channel's scale, of which the best is known only after feedback."""
    format = layer.weight_quantizer.format  # type: ignore[union-attr]
    if not format.has_free_channel_scales:
        return None
    if _inputs(layer) < _FEWEST_FOR_FEEDBACK_ALONE:
        return (0.8, 1.5, 64) if format.bits < 8 else (1.0, 1.08, 24)
    return (0.85, 1.35, 6) if format.bits < 8 else None


def _may_try_gains(layer: Layer) -> bool:
    products = (_gains(layer) or (0, 0, 0))[2] * _inputs(layer) * math.prod(layer.weight.shape)
    return products <= _PRODUCTS_TO_TRY_SCALES and _inputs(layer) <= _widest(layer)


def _compensated(weight: Tensor, covariance: Covariance) -> Tensor:
    """The weight that gives the float output from the quantized input, by ridge regression."""
    if covariance.drift is None:
        return loaded(weight)
    factor, failed = _damped_factor(covariance.moments.clone(), _RIDGE, covariance.rows)
    change = torch.cholesky_solve(covariance.drift, factor).masked_fill_(failed, 0)
    del factor
    return covariance.from_blocks(change.mT).reshape(weight.shape).add_(weight)


def _damped_factor(moments: Tensor, shrinkage: float, rows: int) -> tuple[Tensor, Tensor]:
    """The Cholesky factors, and where there is none. This overwrites `moments`."""
    power = moments.diagonal(dim1=1, dim2=2)
    # The fewer rows were seen for each input, the less the correlations are to be trusted, and the likelier it is that
    # an input only seemed quiet. The median tells how loud it may be, since outliers set the mean.
    scarcity, typical = moments.shape[1] / max(1, rows), power.median(1, keepdim=True).values
    power += scarcity * (shrinkage * power + _VARIANCE_FLOOR * min(scarcity, 1) * typical) + _DAMPING * power.mean(
        1, keepdim=True
    )
    power += torch.finfo(torch.float32).tiny ** 0.5
    factor, failures = torch.linalg.cholesky_ex(moments)
    return factor, failures[:, None, None] != 0


def _reordered(covariance: Covariance, order: Tensor) -> Tensor:
    block = torch.arange(len(order), device=order.device)[:, None, None]
    return covariance.moments[block, order[:, :, None], order[:, None, :]]


def _feedback(covariance: Covariance, order: Tensor) -> tuple[Tensor, Tensor]:
    """Element (j, i), for i before j, is the share of the error of input i that input j takes on.

    With it comes the power of each input that later ones cannot make up for.
    """
    factor, failed = _damped_factor(_reordered(covariance, order.flip(1)), _SHRINKAGE, covariance.rows)
    pivots = factor.diagonal(dim1=1, dim2=2)
    left_over = pivots.square().where(~failed[:, 0], 1).flip(1)
    return factor.div_(pivots.unsqueeze(1).clone()).masked_fill_(failed, 0).flip(1, 2).mT.contiguous(), left_over


def _fixed(format: Format, scales: Tensor, zero_points: Tensor) -> Levels:
    scale, lowest, highest = scales, format.lowest - zero_points, format.highest - zero_points
    if scales.shape[1] == 1:
        return lambda *_: (scale, lowest, highest)
    return lambda inputs, _: (scale[:, inputs], lowest[:, inputs], highest[:, inputs])


def _sweep(weights: Tensor, feedback: Tensor, format: Format, levels: Levels, width: int = _PANEL) -> Tensor:
    """The steps from the zero point. `levels` is asked for each panel of `width` inputs."""
    element, codes, errors = format.element, torch.empty_like(weights), torch.empty_like(weights)
    for start in range(0, weights.shape[1], width):
        panel = slice(start, start + width)
        # What earlier panels pass on is one matrix product; only within a panel is the work sequential.
        targets = torch.baddbmm(weights[:, panel], feedback[:, panel, :start], errors[:, :start])
        tensors = targets, weights[:, panel], codes[:, panel], errors[:, panel], *levels(panel, targets)
        rows = zip(*(tensor.expand_as(targets).split(1, dim=1) for tensor in tensors), strict=True)
        for index, (target, weight, code, error, step, low, high) in enumerate(rows, start):
            wanted = torch.baddbmm(target, feedback[:, index : index + 1, start:index], errors[:, start:index])
            torch.clamp(element.round(wanted.div_(step), may_overwrite=True), low, high, out=code)
            torch.addcmul(weight, code, step, value=-1, out=error)
    return codes
