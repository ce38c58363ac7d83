"""Learned rounding with block-wise reconstruction.

Each weight learns which of its neighbouring codes to take (Nagel et al., "AdaRound", ICML 2020), so that the output of
its block stays near float (Li et al., "BRECQ", ICLR 2021). Then the scales of weights and activations are learned.
All the while, half of the activations skip their quantizer at random (Wei et al., "QDrop", ICLR 2022).
"""

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.distributed import reduced
from fxq._support.precision import full_precision
from fxq._support.progress import track
from fxq.calibration.calibrator import make_room_for_biases
from fxq.execution.blocks import Block, blocks_of
from fxq.execution.executor import Values
from fxq.execution.frontier import Frontier
from fxq.execution.meter import decibels
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Variable
from fxq.numerics.formats import allowed_scale
from fxq.numerics.quantizers import ActivationQuantizer, fake_quantize_activation, spread
from fxq.passes.gptq import is_worth_rounding
from fxq.passes.protocol import Pass, Samples

DEFAULT_STEPS = 250

# Twice as far as Adam can go in all its steps: for codes, and for the logarithms of scales.
_ROUNDING_RATE, _ACTIVATION_RATE, _WEIGHT_RATE = 3.0, 1.0, 0.1
_SHARE_FOR_CODES = 0.7
_CHECKED_SHARE, _MOST_CHECKED = 1 / 6, 8  # of the batches, kept from learning
# After so many blocks in a row that gained less than this, the rest are not worth their time.
_PATIENCE, _LEAST_GAIN_DB = 3, 0.1
_PULL = 6.0


class AdaRound(Pass):
    name = "adaround"
    _samples = None

    def __init__(self, steps: int | None = None) -> None:
        self._steps = DEFAULT_STEPS if steps is None else steps

    def apply(self, graph: Graph, samples: Samples) -> bool:
        reference, quantized = (Frontier(graph, samples, quantized=acts) for acts in (False, True))
        settled: set[nn.Module | None] = {None}
        gains: list[float] = []
        for block in track([block for block in blocks_of(graph) if block.steps], "Learning rounding"):
            reference.run_through(block.steps[-1])
            layers = {layer.weight_quantizer: layer for layer in block.layers if layer.weight_quantizer not in settled}
            settled.update(layers)
            if (learned := list(filter(_is_learned, layers.values()))) and block.outputs:
                with full_precision(graph.device), torch.enable_grad():
                    gains.append(_reconstruct(block, learned, quantized, reference.values, self._steps))
                make_room_for_biases(all_layers(graph))
                logging.getLogger("fxq").debug("AdaRound, to %s: %+.2f dB", learned[-1].name, gains[-1])
                if len(gains) >= _PATIENCE and max(gains[-_PATIENCE:]) < _LEAST_GAIN_DB:
                    break
            quantized.run_through(block.steps[-1])
        return any(gain > 0 for gain in gains)


def _is_learned(layer: Layer) -> bool:
    return is_worth_rounding(layer) and layer.weight_quantizer.format.element.is_uniform  # type: ignore[union-attr]


class _SoftWeight:
    """Each code may move by up to one step, through the points between, and each scale by a factor."""

    def __init__(self, layer: Layer) -> None:
        assert layer.weight_quantizer is not None
        self.quantizer, self._weight = layer.weight_quantizer, layer.weight.value.detach()
        format, self._codes = self.quantizer.format, self.quantizer.codes(self._weight)
        self._steps = self._codes - self.quantizer.broadcast_scales()[1]
        self._bounds = (format.lowest - self._codes).clamp(min=-1), (format.highest - self._codes).clamp(max=1)
        self.moves = torch.zeros_like(self._codes)
        self.log_gain = torch.zeros_like(self.quantizer.scale, requires_grad=True)

    def __call__(self, _: Tensor) -> Tensor:
        return (self._steps + self.moves) * spread(self._scale(), self.quantizer.format, self._weight)

    def loosen(self) -> None:
        """Nearest codes start from the float weight. Codes that an earlier stage has chosen start where they are."""
        exact = self._weight / self.quantizer.broadcast_scales()[0] - self._steps
        self.moves = (
            exact.where(~self.quantizer.code_offsets.any(), 0).clamp(*self._bounds).contiguous().requires_grad_()
        )

    @torch.no_grad()
    def pull_to_grid(self, rate: float) -> None:
        """A proximal step on AdaRound's penalty, which drives each code away from the middle between two."""
        nearest = self.moves.round()
        astray = self.moves - nearest
        pulled = astray.abs().mul_(1 + rate).sub_(rate / 2).clamp_(min=0).copysign_(astray)
        self.moves.copy_(pulled.add_(nearest).clamp_(*self._bounds))

    def commit(self) -> None:
        self.quantizer.scale = self._scale().detach()
        self.quantizer.set_codes(self._weight, self._codes + self.moves)

    def _scale(self) -> Tensor:
        return allowed_scale(self.quantizer.format, self.quantizer.scale * self.log_gain.exp())


class _SoftActivation:
    def __init__(self, quantizer: ActivationQuantizer, random: torch.Generator) -> None:
        self.quantizer, self._random, self.drops = quantizer, random, True
        self.log_gain = torch.zeros_like(quantizer.scale, requires_grad=True)

    def __call__(self, values: Tensor) -> Tensor:
        quantizer = self.quantizer
        rounded = fake_quantize_activation(values, self._scale(), quantizer.zero_point, quantizer.format)
        if quantizer.format.bits >= 8 or not self.drops:
            return rounded
        # One draw serves the whole batch: drawing costs more than quantizing.
        dropped = torch.empty_like(values[:1]).bernoulli_(0.5, generator=self._random)
        return rounded.lerp(values, dropped)

    def commit(self) -> None:
        self.quantizer.scale = self._scale().detach()

    def _scale(self) -> Tensor:
        quantizer = self.quantizer
        return (
            quantizer.scale
            if quantizer.fixed
            else allowed_scale(quantizer.format, quantizer.scale * self.log_gain.exp())
        )


def _reconstruct(block: Block, layers: list[Layer], start: Frontier, wanted: list[Values], steps: int) -> float:
    """Returns the dB gained on batches that were not learned from. If there are none to gain, nothing changes."""
    executor = copy.copy(start.executor)
    random = torch.Generator(executor.graph.device).manual_seed(0)
    weights = [_SoftWeight(layer) for layer in layers]
    used = dict.fromkeys(op.quantizer for op in block.steps)
    activations = [_SoftActivation(module, random) for module in used if isinstance(module, ActivationQuantizer)]
    learners: list[_SoftWeight | _SoftActivation] = [*weights, *activations]
    spared = min(int(len(wanted) * _CHECKED_SHARE), _MOST_CHECKED)
    batches = itertools.cycle(range(spared, len(wanted)))

    def loss(batch: int, acting: Iterable[_SoftWeight | _SoftActivation]) -> Tensor:
        softened: dict[object, Any] = {soft.quantizer: soft for soft in acting}
        executor.stand_ins = {op: softened[op.quantizer] for op in block.steps if op.quantizer in softened}
        values, gradients = Values(start.values[batch]), torch.is_grad_enabled()
        executor.advance(values, start.batches[batch], block.steps, gradients=gradients)
        return _loss(block.outputs, values, wanted[batch])

    @torch.no_grad()
    def error() -> Tensor:
        for soft in activations:
            soft.drops = False
        losses = [loss(batch, learners) for batch in range(spared or len(wanted))]
        for soft in activations:
            soft.drops = True
        return reduced(torch.stack(losses).sum())

    def next_loss() -> Tensor:
        return loss(next(batches), learners)

    before = error()
    for soft in weights:
        soft.loosen()
    code_steps = round(steps * _SHARE_FOR_CODES)
    for progress in _descend(next_loss, {soft.moves: _ROUNDING_RATE for soft in weights}, code_steps):
        for soft in weights:
            soft.pull_to_grid(_PULL * progress / code_steps)
    for soft in weights:
        soft.moves = soft.moves.detach().round()
    if (with_codes := error()) >= before:  # GPTQ is hard to beat in few steps
        for soft in weights:
            soft.moves.zero_()
    rates = {soft.log_gain: _ACTIVATION_RATE for soft in activations} | {
        soft.log_gain: _WEIGHT_RATE for soft in weights
    }
    for _ in _descend(next_loss, rates, steps - code_steps):
        pass
    with torch.no_grad():
        for log_gain in rates if error() >= with_codes.minimum(before) else ():
            log_gain.zero_()
        gain = decibels(float(error() / before))
        for learner in learners if gain > 0 else ():
            learner.commit()
    return gain


def _descend(loss: Callable[[], Tensor], rates: Mapping[Tensor, float], steps: int) -> Iterator[float]:
    """Adam, slowing to a halt. After each step this yields the share of the steps that are done."""
    groups = [{"params": [parameter], "lr": rate / max(1, steps)} for parameter, rate in rates.items()]
    optimizer = torch.optim.Adam(groups, eps=1e-20, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        idle = sum(parameter.flatten()[0] for parameter in rates) * 0  # a batch may not reach what is learned
        gradients = torch.autograd.grad(loss() + idle, list(rates))
        for parameter, gradient in zip(rates, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(reduced(gradient))  # the fused step ignores strides
        optimizer.step()
        schedule.step()
        yield (step + 1) / steps


def _loss(outputs: Sequence[Variable], actual: Values, wanted: Values) -> Tensor:
    errors = ((actual[output] - wanted[output]).nan_to_num(0.0, 0.0, 0.0) for output in outputs)  # masks hold infinity
    return torch.stack([error.square().mean() for error in errors]).sum()
