"""Choosing a divisor for each channel, and a range for each quantizer, that leave the least noise at the outputs.

A channel that is stretched gets finer steps. But it comes nearer to being clipped, it may crowd the other channels of
another quantizer that it passes, and its weights in the next layer get coarser. Each of these has a smooth estimate, so
all groups are solved together by descent.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxq.ir.layers import Layer
from fxq.ir.views import Operation, Variable
from fxq.passes.channels import Channels
from fxq.passes.equalization_groups import Gate, Group

_STEPS = 50
_SMALLEST_DIVISOR, _WIDEST_MARGIN = 1e-4, 5.0  # the second is a logarithm
_SHARPNESS = 8  # of the smooth maximum over the quantizers that a channel passes
_WEIGHT_OF_PEAK = 4.0  # a clipped peak has neighbours that are clipped too, and their errors add up
_LEAST_SPREAD = 0.02  # of a channel's peaks, even if all that were seen are alike
# A quiet channel may wake up to this share of the usual peak, and to far more in a tensor whose peaks come in bursts.
_WAKING, _WAKING_IN_BURSTS = 0.001, 3.0
_LEAST_ACTIVITY = 1e-3  # zeros take no rounding error
_LEAST_GAIN = 0.01  # of the median channel's, since a few samples may not have reached a channel


def solve(
    groups: Sequence[Group],
    gates: Sequence[Gate],
    profiles: Mapping[Variable, Channels],
    gains: Mapping[Operation, Tensor],
) -> tuple[dict[Variable, Tensor], dict[Operation, Tensor]]:
    """The divisors of each tensor in the groups and of each gate, and each quantizer's two ends after dividing."""
    # It takes thousands of tiny steps in double precision, which suit no GPU.
    device, problem = next(iter(gains)).graph.device, _Problem(groups, gates, profiles, gains)
    ends, margins = problem.start.log().requires_grad_(), problem.start.new_full((problem.size,), 0.1).requires_grad_()
    optimizer = torch.optim.Rprop([ends, margins], lr=0.1, step_sizes=(1e-3, 0.5))
    for _ in range(_STEPS):
        with torch.enable_grad():
            ends.grad, margins.grad = torch.autograd.grad(problem.noise(ends.exp(), margins), [ends, margins])
        optimizer.step()
    divisors, ranges = problem.solution(ends.detach().exp(), margins.detach())
    return {v: tensor.to(device) for v, tensor in divisors.items()}, dict(zip(gains, ranges.to(device), strict=True))


class _Problem:
    """Flat tensors, with an entry for each channel of each quantizer. Two rows are its two sides.

    An entry's divisor is that of one of the groups' channels, over that of another. Channel 0 stands for 1.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        gates: Sequence[Gate],
        profiles: Mapping[Variable, Channels],
        gains: Mapping[Operation, Tensor],
    ) -> None:
        self._sizes, self._ratios = [1], dict[Variable, tuple[Tensor, Tensor]]()
        for group in groups:
            self._ratios |= {v: (at.cpu() + sum(self._sizes), at.cpu() * 0) for v, at in group.channels.items()}
            self._sizes.append(group.size)
        for gate in gates:
            unscaled = torch.zeros(gate.result.shape[1], dtype=torch.long)
            result, source = (self._ratios.get(end, (unscaled,))[0] for end in (gate.result, gate.source))
            self._ratios |= {end.output: (result, source) for end in (gate.factor, gate.node) if end}
        self.size, self._quantizer_nodes, of_gates = sum(self._sizes), list(gains), {gate.node for gate in gates}
        readers = [layer for group in groups for layer in group.readers if layer.weight_quantizer]
        entries, of_nodes = [], []
        for index, node in enumerate(self._quantizer_nodes):
            channels, gain, format = profiles[node.output].cpu(), _usable(gains[node].cpu()), node._operator.format
            constants = (torch.full_like(gain, value) for value in (index, _ceiling(node), node not in of_gates))
            entries.append(
                (
                    *self._ratios[node.output],
                    *constants,
                    gain * (channels.activity + _LEAST_ACTIVITY),
                    gain * _share_near_peaks(channels),
                    channels.variance,
                    *_tails(channels),
                )
            )
            noises = [_weight_noise(layer) for layer in readers if layer.input == node.output]
            of_nodes.append([format.highest, format.symmetric, sum(noises) / max(1, len(noises))])
        columns = [torch.cat(column, -1) for column in zip(*entries, strict=True)]
        self._channel, self._over, node_index, self._ceiling, leads, self._gain, self._per_peak, self._variance = (
            columns[:-2]
        )
        self._node_of_quantizer, (self._mode, self._spread) = node_index.long(), columns[-2:]
        self._levels, symmetric, self._weight_noise = self._gain.new_tensor(of_nodes).T
        self._is_symmetric, reach = symmetric > 0, self._mode + 3 * self._spread
        widest = self._gain.new_zeros(2, len(self._quantizer_nodes)).scatter_reduce(
            1, self._node_of_quantizer.expand(2, -1), reach, "amax"
        )
        self._has_side, self._reach = widest > 0, reach * leads
        self.start = widest.maximum(widest.amax(0).where(widest.amax(0) > 0, 1) / 16)
        # A gate's range starts from the divisors that the other ranges give.
        divided = (reach / self._of_entries(self._divisors(self.start, self._gain.new_zeros(self.size)))).where(
            leads == 0, 0
        )
        self.start = self.start.scatter_reduce(1, self._node_of_quantizer.expand(2, -1), divided, "amax")

    def noise(self, ends: Tensor, margins: Tensor) -> Tensor:
        divisors, used = self._of_entries(self._divisors(ends, margins)), ends * self._has_side
        steps = used.amax(0).where(self._is_symmetric, used.sum(0)) / self._levels
        limits = used.amax(0).where(self._is_symmetric, ends)[:, self._node_of_quantizer] * divisors
        excess = (self._mode - limits) / self._spread.clamp(min=1e-30)
        # The peak of a batch has an exponential tail. Deep inside it, the exponential is continued by a parabola.
        beyond = excess.clamp(min=0)
        clipped = 2 * self._spread.square() * excess.clamp(-60, 0).exp() * (1 + beyond + beyond.square() / 2)
        terms = self._gain * divisors.square(), self._variance / divisors.square()
        gain, variance = (torch.zeros_like(steps).index_add(0, self._node_of_quantizer, term) for term in terms)
        return (gain * (steps.square() / 12 + self._weight_noise * variance)).sum() + (self._per_peak * clipped).sum()

    def solution(self, ends: Tensor, margins: Tensor) -> tuple[dict[Variable, Tensor], Tensor]:
        found = self._divisors(ends, margins)
        # Within a group only ratios matter. With the largest divisor at 1, no value becomes smaller than it was.
        tops = torch.cat([part.amax().expand(len(part)) for part in found.split(self._sizes)])
        divisors = {
            v: ((found / tops)[one] / (found / tops)[other]).float() for v, (one, other) in self._ratios.items()
        }
        ratios = (self._ratios[node.output] for node in self._quantizer_nodes)
        below, above = ends * self._has_side * torch.stack([tops[one[0]] / tops[other[0]] for one, other in ratios])
        # The zero point is a whole number. It is rounded up, since the low side may be only a few steps.
        steps = (below + above) / self._levels
        spare = ((below / steps).ceil() * steps - below).where(~self._is_symmetric, 0).nan_to_num(0.0)
        return divisors, torch.stack([-below - spare, (above - spare).where(below + above > 0, 1)], 1).float()

    def _divisors(self, ends: Tensor, margins: Tensor) -> Tensor:
        """Each channel about fills the first range that it meets, so that a range takes its channels along."""
        filled = (self._reach / ends[:, self._node_of_quantizer]).pow(_SHARPNESS).sum(0)
        fitted = margins.new_full((self.size,), _SMALLEST_DIVISOR**_SHARPNESS).index_add(0, self._channel, filled)
        # A quantizer absorbs a ReLU6 only while no channel's bound lies inside its range.
        # That limit is smooth too, or a channel that met it could not come back.
        bounded = (ends[1, self._node_of_quantizer] / self._ceiling).pow(_SHARPNESS)
        free = fitted * (_SHARPNESS * margins.clamp(-_WIDEST_MARGIN, _WIDEST_MARGIN)).exp()
        divisors = free.reciprocal().index_add(0, self._channel, bounded).pow(-1 / _SHARPNESS)
        return torch.cat([divisors.new_ones(1), divisors[1:]])

    def _of_entries(self, divisors: Tensor) -> Tensor:
        return divisors[self._channel] / divisors[self._over]


def _usable(gains: Tensor) -> Tensor:
    gains = gains.double()
    return (gains + _LEAST_GAIN * gains.quantile(0.5) + 1e-6 * gains.mean()).where(gains.any(), 1.0)


def _tails(channels: Channels) -> tuple[Tensor, Tensor]:
    """Those of `Channels.tails`, widened for what a few samples do not show."""
    mode, spread = (tensor.double() for tensor in channels.tails())
    mean, count = channels.peaks.mean(1), len(channels.lows)
    burst = (spread.sum(1, True) / mean.sum(1, True)).nan_to_num(0.0)
    # A flat channel stays flat, unless it is a ReLU that holds it so.
    lively = (
        (channels.variance.sqrt() / channels.variance.sqrt().mean())
        .nan_to_num(0.0)
        .clamp(max=1)
        .maximum(1 - channels.activity)
    )
    waking = (_WAKING + _WAKING_IN_BURSTS * burst.square() * lively) * (mean + spread).mean(1, keepdim=True)
    return mode, spread + (_LEAST_SPREAD + 0.2 / count**2) * mean + waking


def _share_near_peaks(channels: Channels) -> Tensor:
    """Of the positions, for each side. Many values lie at a peak near the mean, as at the bottom of SiLU."""
    distances = torch.stack([channels.mean - channels.lows.mean(0), channels.highs.mean(0) - channels.mean])
    crowded = (-distances.square() / channels.variance / 2).exp().nan_to_num(1.0)
    return crowded.clamp(min=min(_WEIGHT_OF_PEAK, max(1, channels.rows / 8)) / channels.rows).double()


def _ceiling(node: Operation) -> float:
    clamp = node.inputs[0].producer
    return float(clamp["max"]) if clamp and clamp.type == "clamp" and clamp["max"] is not None else 1e30


def _weight_noise(layer: Layer) -> float:
    """Of a layer's rounded weights, over the gain of its input times that input's variance."""
    weight, format = layer.weight.value, layer.weight_quantizer.format  # type: ignore[union-attr]
    if layer.is_depthwise and format.granularity != "tensor":  # each channel's filter has a scale of its channels
        return 0.0
    peaks = weight.flatten(1).abs().amax(1)
    ranges = (peaks.amax().expand_as(peaks) if format.granularity == "tensor" else peaks).square().sum()
    crest = float(ranges / weight.square().sum().clamp(min=torch.finfo(torch.float32).tiny))
    return crest * weight[0, 0].numel() / layer.groups / 12 / 4 ** (format.bits - 1)
