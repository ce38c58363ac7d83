"""A backward pass from a random direction in the outputs.

It goes back a stretch at a time, and runs each again, so that it holds few weights and activations.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq._support.deferred import Deferred, loaded
from fxq._support.memory import Rows, in_rows
from fxq._support.precision import full_precision
from fxq.errors import FxqError, first_line
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor, Values, is_stored, stretches
from fxq.execution.figures import signal_norms
from fxq.execution.meter import counted_outputs
from fxq.ir import schema
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import WeightQuantizer
from fxq.planning.work import size

Gradient = Iterable[tuple[Rows, Tensor]]  # in parts, since that of a weight is as large as the weight
Note = Callable[[Operation, Tensor, Gradient, Batch], None]  # sees a quantizer node, its values and their gradient
_LITTLE_MORE = 1.5  # times the activations of the largest stretch
_log = logging.getLogger("fxq")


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


class Backward:
    """Calls `note` at each of `nodes` that a gradient reaches. None does if an operator has no derivative."""

    def __init__(self, graph: Graph, nodes: Sequence[Operation], note: Note) -> None:
        self._graph, self._note, self._random = graph, note, torch.Generator().manual_seed(0)
        self._dial = torch.zeros((), device=graph.device, requires_grad=True)
        self._plain = Executor(graph)
        stand_ins: dict[Operation, Callable[..., Tensor]] = {}
        for node in nodes:
            if isinstance(node.quantizer, WeightQuantizer) and all(_takes_rows(op, node) for op in node.children):
                stand_ins |= {op: functools.partial(self._tap_layer, op) for op in node.children}
            else:
                stand_ins[node] = functools.partial(self._tap, node)
        self._tapped = Executor(graph, stand_ins=stand_ins)
        self._stretches = _stretches(self._plain.steps)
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
        return _Tap.apply(values, self._dial, lambda gradient: self._note(node, seen, [(..., gradient)], batch))

    def _tap_layer(self, op: Operation, *args: Any, **kwargs: Any) -> Tensor:
        """The gradient of its weight follows from that of its output, a few rows at a time."""
        named, batch = schema.by_name(op._operator, args, kwargs), self._batch
        weight, source = named["weight"].detach(), named["input" if op.type == "linear" else "indices"].detach()

        def show(gradient: Tensor) -> None:
            by_position = gradient.reshape(-1, gradient.shape[-1])
            if op.type == "linear":
                inputs = source.reshape(-1, source.shape[-1])
                parts: Gradient = ((rows, by_position[:, rows].T @ inputs) for rows in in_rows(weight))
            else:
                used, places = source.flatten().unique(return_inverse=True)
                parts = [(used, by_position.new_zeros(len(used), weight.shape[1]).index_add_(0, places, by_position))]
            self._note(op["weight"].producer, weight, parts, batch)

        return _Tap.apply(op._operator(*args, **kwargs), self._dial, show)


def _takes_rows(op: Operation, node: Operation) -> bool:
    """Whether `op` is a linear layer or a lookup with that weight."""
    return op.type in ("linear", "embedding") and op["weight"] == node.output and len(node.output.shape) == 2


def _stretches(steps: Sequence[Operation]) -> list[Sequence[Operation]]:
    """Only one, where running all twice would save little memory. A CNN has most activations before most weights."""
    found = stretches(steps, _weight_bytes)
    activations = [sum(map(_activation_bytes, stretch)) for stretch in found]
    is_loaded = not any(isinstance(v.value, Deferred) for op in steps for v in op.inputs if v.is_parameter)
    return [steps] if is_loaded and sum(activations) <= _LITTLE_MORE * max(activations) else found


def _activation_bytes(op: Operation) -> int:
    return sum(size(value) * value.dtype.itemsize for value in op.outputs if value.is_tensor and not is_stored(op))


def _weight_bytes(op: Operation) -> int:
    return sum(variable.value.nbytes for variable in op.inputs if variable.is_parameter)


def _direction(output: Tensor, random: torch.Generator) -> Tensor:
    """Scaled so that the noise along it is a share of the signal, as the figures see that."""
    signs = torch.randint(2, output.shape, generator=random, dtype=torch.float32).mul_(2).sub_(1)
    scaled = signs.div_(signal_norms(output)).nan_to_num_(0, 0, 0).to(output)
    return scaled.masked_fill_((output == 0) | ~output.isfinite(), 0)
