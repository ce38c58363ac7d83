"""How much of the noise in each channel of a tensor reaches the model's outputs.

A backward pass from a random direction in the outputs estimates that for all tensors at once (Hutchinson, 1989).
It goes back a stretch at a time, and runs each again, so that it holds few weights and activations.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import loaded
from fxq._support.distributed import reduced
from fxq._support.memory import Rows
from fxq._support.precision import full_precision
from fxq.errors import FxqError, first_line
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor, Values, stretches
from fxq.execution.figures import signal_norms
from fxq.execution.meter import counted_outputs
from fxq.execution.sample import leading, pieces
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import BiasQuantizer, WeightQuantizer

_SAMPLES, _AT_ONCE = 8, 4
# Rounding errors are alike wherever a channel is flat, and add up there. This share of that sum is taken for real.
_COHERENT_SHARE = 0.05
_log = logging.getLogger("fxq")

Note = Callable[[Operation, Tensor, Tensor, Batch], None]  # sees a quantizer node, its float values and their gradient


def noise_gains(graph: Graph, batches: Sequence[Batch], axes: Mapping[Operation, int]) -> dict[Operation, Tensor]:
    """For each quantizer, with its channel axis: the outputs' noise share for a unit of noise power in each channel.

    It is zero where no gradient arrives.
    """
    gains = {node: torch.zeros(node.output.shape[axis], device=graph.device) for node, axis in axes.items()}
    chosen = _chosen(graph, batches)

    def note(node: Operation, values: Tensor, gradient: Tensor, batch: Batch) -> None:
        by_channel = gradient.movedim(axes[node], -1)
        rows = by_channel.reshape(len(by_channel) if by_channel.dim() > 1 else 1, -1, by_channel.shape[-1])
        gains[node] += (rows.square().sum((0, 1)) + _COHERENT_SHARE * rows.sum(1).square().sum(0)) / len(chosen)

    _Backward(graph, list(axes), note).run(chosen)
    return {node: reduced(gain).nan_to_num(0, 0, 0) for node, gain in gains.items()}


def predicted_noise(graph: Graph, batches: Sequence[Batch]) -> dict[nn.Module, float]:
    """To first order, the share of noise in the outputs if one quantizer of a weight or an activation acts alone.

    Where no gradient reaches the outputs, it is the share of noise in the quantizer's own tensor.
    """
    nodes = [op for op in graph.operations.values() if op.quantizer and not isinstance(op.quantizer, BiasQuantizer)]
    chosen = _chosen(graph, batches)
    places, powers = {node: index for index, node in enumerate(nodes)}, torch.zeros(len(nodes), device=graph.device)

    def note(node: Operation, values: Tensor, gradient: Tensor, batch: Batch) -> None:
        for rows, errors in _errors(node, values):
            effects = errors.mul_(gradient[rows])
            # A weight's errors are independent, so their powers add. That is far steadier than the power of their sum.
            if not node.inputs[0].is_constant:
                effects = batch.by_sample(torch.atleast_2d(effects)).flatten(1).sum(1)
            powers[places[node]] += effects.square_().sum()

    _Backward(graph, nodes, note).run(chosen)
    shares = reduced(powers / len(chosen))
    shares = shares if shares.any() else _local_noise(graph, nodes, chosen)
    found: dict[nn.Module, float] = defaultdict(float)
    for node, share in zip(nodes, shares.nan_to_num(0, 0, 0).tolist(), strict=True):
        found[node._operator] += share
    return found


def _chosen(graph: Graph, batches: Sequence[Batch]) -> list[Batch]:
    return leading((piece for batch in batches for piece in pieces(graph, batch, _AT_ONCE)), _SAMPLES)


def _errors(node: Operation, values: Tensor) -> Iterable[tuple[Rows, Tensor]]:
    quantizer = node._operator
    return quantizer.errors(values) if isinstance(quantizer, WeightQuantizer) else [(..., quantizer(values) - values)]


def _local_noise(graph: Graph, nodes: Sequence[Operation], batches: Sequence[Batch]) -> Tensor:
    powers = torch.zeros(2, len(nodes), device=graph.device)  # of each error, and of its signal

    def observe(index: int, values: Tensor, _: Batch) -> None:
        for rows, errors in _errors(nodes[index], values):
            powers[:, index] += torch.stack([errors.norm(), values[rows].norm()]).square()

    Executor(graph).observe(batches, {node.output: functools.partial(observe, i) for i, node in enumerate(nodes)})
    return torch.div(*reduced(powers))


class _Tap(torch.autograd.Function):
    """Shows its gradient on the way back. Asking for that of `dial` leads a backward pass through every tap."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, dial: Tensor, show: Callable[[Tensor], None]) -> Tensor:
        ctx.show = show
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.show(gradient)
        return gradient, None, None


class _Backward:
    """Calls `note` at each of `nodes` that a gradient reaches. None does if an operator has no derivative."""

    def __init__(self, graph: Graph, nodes: Sequence[Operation], note: Note) -> None:
        self._graph, self._note, self._random = graph, note, torch.Generator().manual_seed(0)
        self._dial = torch.zeros((), device=graph.device, requires_grad=True)
        self._plain = Executor(graph)
        self._tapped = Executor(graph, stand_ins={node: functools.partial(self._tap, node) for node in nodes})
        self._stretches = stretches(self._plain.steps, _weight_bytes)
        self._after_taps = {node.output for node in nodes}
        for op in graph.operations.values():
            self._after_taps.update(() if self._after_taps.isdisjoint(op.inputs) else op.outputs)

    def run(self, batches: Sequence[Batch]) -> None:
        for batch in batches if self._after_taps else ():
            try:
                self._run(batch.to(self._graph.device))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, FxqError) as error:
                _log.info("No gradient reaches the outputs, so each tensor's own error counts: %s", first_line(error))

    def _run(self, batch: Batch) -> None:
        self._batch, starts, gradients = batch, [self._plain.start(batch)], None
        for stretch in self._stretches[:-1]:
            starts.append(self._plain.advance(Values(starts[-1]), batch, stretch))
        for stretch in reversed(self._stretches):
            gradients = self._through(stretch, starts.pop(), batch, gradients)

    def _through(
        self, stretch: Sequence[Operation], start: Values, batch: Batch, gradients: Mapping[Variable, Tensor] | None
    ) -> dict[Variable, Tensor]:
        """From the gradients at its end, or else at the outputs, those at its start."""
        leaves = {
            variable: values.detach().requires_grad_()
            for variable, values in start.items()
            if variable in self._after_taps and isinstance(values, Tensor) and values.is_floating_point()
        }
        end = self._tapped.advance(Values(start | leaves), batch, stretch, gradients=True)
        gradients = self._directions(end, batch) if gradients is None else gradients
        if not (reached := [variable for variable in gradients if end[variable].requires_grad]):
            return {}
        outputs, given = ([side[variable] for variable in reached] for side in (end, gradients))
        with full_precision(self._graph.device):
            _, *found = torch.autograd.grad(outputs, [self._dial, *leaves.values()], given, allow_unused=True)
        return {variable: gradient for variable, gradient in zip(leaves, found, strict=True) if gradient is not None}

    def _directions(self, end: Values, batch: Batch) -> dict[Variable, Tensor]:
        counted = (variable for _, variable, _ in counted_outputs(self._graph, list(self._graph.outputs)))
        return {
            variable: _direction(batch.at(variable).without_padding(end[variable].detach()), self._random)
            for variable in counted
            if end[variable].requires_grad and end[variable].is_floating_point()
        }

    def _tap(self, node: Operation, values: Tensor) -> Tensor:
        values = loaded(values.detach()) if node.inputs[0].is_constant else values
        if not values.numel():
            return values
        seen, batch = values.detach(), self._batch
        return _Tap.apply(values, self._dial, lambda gradient: self._note(node, seen, gradient, batch))


def _weight_bytes(op: Operation) -> int:
    return sum(variable.value.nbytes for variable in op.inputs if variable.is_parameter)


def _direction(output: Tensor, random: torch.Generator) -> Tensor:
    """Scaled so that the noise along it is a share of the signal, as the figures see that."""
    signs = torch.randint(2, output.shape, generator=random, dtype=torch.float32).mul_(2).sub_(1)
    scaled = signs.div_(signal_norms(output)).nan_to_num_(0, 0, 0).to(output)
    return scaled.masked_fill_((output == 0) | ~output.isfinite(), 0)
