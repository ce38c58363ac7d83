"""Learned rounding with block-wise reconstruction.

Each weight learns which of two neighbouring codes to take (Nagel et al., "AdaRound", ICML 2020), so that the output of
its block stays near float (Li et al., "BRECQ", ICLR 2021). Activation scales are learned too, while half of the
activations skip their quantizer at random (Wei et al., "QDrop", ICLR 2022).
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq._distributed import reduced
from fxq._progress import track
from fxq.calibration.calibrator import make_room_for_biases
from fxq.calibration.running import full_precision, release_weights
from fxq.calibration.sample import sample_from
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.formats import allowed_scale, fake_quantize
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.refine.blocks import Block, blocks_of
from fxq.refine.error_feedback import is_worth_rounding
from fxq.refine.lockstep import Lockstep, Values

DEFAULT_STEPS = 250

_ROUNDING_RATE, _SCALE_RATE = 3.0, 1.0  # how far Adam can go in all its steps
_LEANING = 0.3  # at most how far from its present code a weight starts, toward its float value
_PULL = 20.0
_WARM_UP = 0.2


def learn_rounding(graph: Graph, batches: Iterable[Any], *, steps: int = DEFAULT_STEPS) -> bool:
    """Block by block, train the present codes and activation scales for `steps` steps. The float weights are kept.

    Returns whether anything changed. Only one block's inputs and outputs are held at a time.
    """
    feeds = sample_from(graph, batches)
    reference, quantized = (Lockstep(graph, feeds, quantized=flag) for flag in (False, True))
    settled: set[nn.Module | None] = {None}
    for block in track(blocks_of(graph), "Learning rounding"):
        reference.advance(block.nodes)
        layers = {layer.weight_quantizer: layer for layer in block.layers if layer.weight_quantizer not in settled}
        settled.update(layers)
        if learned := [layer for layer in layers.values() if is_worth_rounding(layer)]:
            with full_precision(graph.device), torch.enable_grad():
                _reconstruct(block, learned, quantized.values, reference.values, steps)
            make_room_for_biases(all_layers(graph))
        quantized.advance(block.nodes)
    release_weights(graph)
    return len(settled) > 1


class _SoftWeight:
    """Each code as a point between two neighbours. `share` is the way from the lower to the upper."""

    def __init__(self, layer: Layer) -> None:
        assert layer.weight_quantizer is not None
        self.quantizer, self.weight = layer.weight_quantizer, layer.weight.value.detach()
        self.scale, self.zero_point = self.quantizer.grid()
        format, codes = self.quantizer.format, self.quantizer.codes(self.weight)
        start = codes + (self.weight / self.scale + self.zero_point - codes).clamp(-_LEANING, _LEANING)
        self.lower = start.floor().clamp(format.lowest, format.highest - 1)
        self.share = (start - self.lower).clamp(0, 1).requires_grad_()
        self._floor = (self.lower - self.zero_point) * self.scale

    def __call__(self, _: Tensor) -> Tensor:
        return torch.addcmul(self._floor, self.share, self.scale)

    def pull_apart(self, rate: float) -> None:
        """A proximal step on AdaRound's penalty, which drives each share to 0 or 1."""
        self.share.sub_(0.5).mul_(1 + rate).add_(0.5).clamp_(0, 1)

    def commit(self) -> None:
        self.quantizer.set_codes(self.weight, self.lower + self.share.detach().round())


class _SoftActivation:
    def __init__(self, quantizer: ActivationQuantizer, random: torch.Generator) -> None:
        self.quantizer, self._random = quantizer, random
        self.log_gain = torch.zeros_like(quantizer.scale, requires_grad=True)

    def __call__(self, values: Tensor) -> Tensor:
        quantizer = self.quantizer
        rounded = fake_quantize(values, self._scale(), quantizer.zero_point, quantizer.format)
        if quantizer.format.bits >= 8:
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


def _reconstruct(block: Block, layers: list[Layer], inputs: list[Values], wanted: list[Values], steps: int) -> None:
    random = torch.Generator(block.graph.device).manual_seed(0)
    weights = [_SoftWeight(layer) for layer in layers]
    activations = [_SoftActivation(quantizer, random) for quantizer in block.own_activation_quantizers()]
    learners: list[_SoftWeight | _SoftActivation] = [*weights, *activations]
    stand_ins: dict[nn.Module, Any] = {soft.quantizer: soft for soft in learners}
    groups = [
        {"params": [soft.share for soft in weights], "lr": _ROUNDING_RATE / steps},
        {"params": [soft.log_gain for soft in activations], "lr": _SCALE_RATE / steps},
    ]
    optimizer = torch.optim.Adam(groups, eps=1e-20, fused=True)
    for step in range(steps):
        index = step % len(inputs)
        optimizer.zero_grad()
        _loss(block.outputs, block.run(inputs[index], stand_ins), wanted[index]).backward()
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            parameter.grad = None if parameter.grad is None else reduced(parameter.grad)
        optimizer.step()
        with torch.no_grad():
            for soft in weights:
                soft.pull_apart(_PULL * max(0, step / steps - _WARM_UP) / steps)
    with torch.no_grad():
        for learner in learners:
            learner.commit()


def _loss(outputs: Sequence[fx.Node], actual: Mapping[fx.Node, Tensor], wanted: Mapping[fx.Node, Tensor]) -> Tensor:
    errors = ((actual[node] - wanted[node]).nan_to_num(0.0, 0.0, 0.0) for node in outputs)  # masks hold infinity
    return torch.stack([error.square().mean() for error in errors]).sum()
