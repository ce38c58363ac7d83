"""How much of the noise in each channel of a tensor reaches the model's outputs.

A backward pass from a random direction in the outputs estimates that for all tensors at once (Hutchinson, 1989).
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fxq._support.deferred import has_deferred
from fxq._support.distributed import reduced
from fxq._support.precision import full_precision
from fxq.errors import FxqError, first_line
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor, release_weights
from fxq.execution.figures import signal_norms
from fxq.execution.meter import counted_outputs
from fxq.execution.sample import leading, pieces
from fxq.ir.graph import Graph
from fxq.ir.views import Operation
from fxq.numerics.quantizers import BiasQuantizer

_SAMPLES, _AT_ONCE = 8, 4
# Rounding errors are alike wherever a channel is flat, and add up there. This share of that sum is taken for real.
_COHERENT_SHARE = 0.05
_log = logging.getLogger("fxq")


def noise_gains(graph: Graph, batches: Sequence[Batch], axes: Mapping[Operation, int]) -> dict[Operation, Tensor]:
    """For each quantizer, with its channel axis: the outputs' noise share for a unit of noise power in each channel.

    It is zero where no gradient arrives.
    """
    gains = {node: torch.zeros(node.output.shape[axis], device=graph.device) for node, axis in axes.items()}
    dial, random = torch.zeros((), device=graph.device, requires_grad=True), torch.Generator().manual_seed(0)
    chosen = leading((piece for batch in batches for piece in pieces(graph, batch, _AT_ONCE)), _SAMPLES)

    def note(node: Operation, gradient: Tensor) -> None:
        by_channel = gradient.movedim(axes[node], -1)
        rows = by_channel.reshape(len(by_channel) if by_channel.dim() > 1 else 1, -1, by_channel.shape[-1])
        gains[node] += (rows.square().sum((0, 1)) + _COHERENT_SHARE * rows.sum(1).square().sum(0)) / len(chosen)

    def tapped(node: Operation, values: Tensor) -> Tensor:
        values = values if values.requires_grad else values + dial
        if values.numel():
            values.register_hook(functools.partial(note, node))
        return values

    executor = Executor(graph, stand_ins={node: functools.partial(tapped, node) for node in axes})
    for batch in chosen if axes else ():
        _backward(executor, batch, dial, random)
    return {node: reduced(gain).nan_to_num(0, 0, 0) for node, gain in gains.items()}


def predicted_noise(graph: Graph, batches: Sequence[Batch]) -> dict[nn.Module, float]:
    """To first order, the share of noise in the outputs if one quantizer of a weight or an activation acts alone.

    Where no gradient reaches the outputs, it is the share of noise in the quantizer's own tensor.
    """
    if has_deferred(graph):  # a backward pass would hold all the weights
        return defaultdict(float)
    nodes = [op for op in graph.operations.values() if op.quantizer and not isinstance(op.quantizer, BiasQuantizer)]
    dials, random = torch.zeros(len(nodes), device=graph.device, requires_grad=True), torch.Generator().manual_seed(0)

    local = torch.zeros(2, len(nodes), device=graph.device)  # the power of each error, and of its signal

    of_weights = torch.zeros(len(nodes), device=graph.device)

    def note(index: int, error: Tensor, gradient: Tensor) -> None:
        """A weight's errors are independent, so their powers add. That is far steadier than the power of their sum."""
        of_weights[index] += (error * gradient).square().sum()

    def dialled(index: int, values: Tensor) -> Tensor:
        with torch.no_grad():
            error = nodes[index]._operator(values) - values
            local[:, index] += torch.stack([error.norm(), values.norm()]).square()
        result = torch.addcmul(values, error, dials[index])
        if nodes[index].inputs[0].is_constant and result.requires_grad:
            result.register_hook(functools.partial(note, index, error))
        return result

    executor = Executor(graph, stand_ins={node: functools.partial(dialled, index) for index, node in enumerate(nodes)})
    chosen = leading((one for batch in batches for one in pieces(graph, batch, 1)), _SAMPLES)
    powers = torch.stack([_backward(executor, batch, dials, random) for batch in chosen]).square().sum(0)
    powers = reduced(of_weights.where(of_weights > 0, powers) / len(chosen))
    powers = powers if powers.any() else torch.div(*reduced(local))
    release_weights(nodes)
    found: dict[nn.Module, float] = defaultdict(float)
    for node, power in zip(nodes, powers.nan_to_num(0, 0, 0).tolist(), strict=True):
        found[node._operator] += power
    return found


def _backward(executor: Executor, batch: Batch, dials: Tensor, random: torch.Generator) -> Tensor:
    """The gradient of the outputs along a random direction. It is zero if an operator has no derivative."""
    graph, batch = executor.graph, batch.to(dials.device)
    try:
        values = executor.advance(executor.start(batch), batch, executor.steps, gradients=True)
        counted = ((variable, values[variable]) for _, variable, _ in counted_outputs(graph, list(graph.outputs)))
        outputs = {v: tensor for v, tensor in counted if tensor.requires_grad and tensor.is_floating_point()}
        directions = [_direction(batch.at(v).without_padding(tensor.detach()), random) for v, tensor in outputs.items()]
        with full_precision(graph.device):
            return torch.autograd.grad(list(outputs.values()), dials, directions, materialize_grads=True)[0]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, FxqError) as error:
        _log.info("Going by the error in each tensor, since no gradient reaches the outputs: %s", first_line(error))
        return torch.zeros_like(dials)


def _direction(output: Tensor, random: torch.Generator) -> Tensor:
    """Scaled so that the noise along it is a share of the signal, as the figures see that."""
    signs = torch.randint(2, output.shape, generator=random).mul_(2).sub_(1)
    scaled = (signs / signal_norms(output)).nan_to_num(0, 0, 0).to(output)
    return scaled.where(output.nan_to_num(0, 0, 0) != 0, 0)
