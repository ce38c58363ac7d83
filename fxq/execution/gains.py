"""How much of the noise in each channel of a tensor reaches the model's outputs.

A backward pass from a random direction in the outputs estimates that for all tensors at once (Hutchinson, 1989).
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fxq._support.deferred import row_reader
from fxq._support.distributed import reduced
from fxq._support.memory import Rows, in_rows
from fxq.execution.backward import Backward, Gradient
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor
from fxq.execution.sample import leading, pieces
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import BiasQuantizer, WeightQuantizer
from fxq.planning.work import example_samples, products

_SAMPLES, _FEWEST_SAMPLES, _AT_ONCE = 8, 2, 4
_MOST_PRODUCTS = 1 << 40
# Rounding errors are alike wherever a channel is flat, and add up there. This share of that sum is taken for real.
_COHERENT_SHARE = 0.05


def noise_gains(graph: Graph, batches: Sequence[Batch], axes: Mapping[Operation, int]) -> dict[Operation, Tensor]:
    """For each quantizer, with its channel axis: the outputs' noise share for a unit of noise power in each channel.

    It is zero where no gradient arrives.
    """
    gains = {node: torch.zeros(node.output.shape[axis], device=graph.device) for node, axis in axes.items()}
    chosen = _chosen(graph, batches)

    def note(node: Operation, values: Tensor, parts: Gradient, batch: Batch) -> None:
        [(_, gradient)] = parts
        by_channel = gradient.movedim(axes[node], -1)
        rows = by_channel.reshape(len(by_channel) if by_channel.dim() > 1 else 1, -1, by_channel.shape[-1])
        gains[node] += (rows.square().sum((0, 1)) + _COHERENT_SHARE * rows.sum(1).square().sum(0)) / len(chosen)

    Backward(graph, list(axes), note).run(chosen)
    return {node: reduced(gain).nan_to_num(0, 0, 0) for node, gain in gains.items()}


def predicted_noise(graph: Graph, batches: Sequence[Batch]) -> dict[nn.Module, float]:
    """To first order, the share of noise in the outputs if one quantizer of a weight or an activation acts alone.

    Where no gradient reaches the outputs, it is the share of noise in the quantizer's own tensor.
    """
    nodes = [op for op in graph.operations.values() if op.quantizer and not isinstance(op.quantizer, BiasQuantizer)]
    chosen = _chosen(graph, batches)
    places, powers = {node: index for index, node in enumerate(nodes)}, torch.zeros(len(nodes), device=graph.device)

    def note(node: Operation, values: Tensor, parts: Gradient, batch: Batch) -> None:
        errors = _errors(node, values)
        for rows, gradient in parts:
            effects = errors(rows).mul_(gradient)
            # The powers of independent errors add, which is far steadier than the power of their sum. Those of a weight
            # are independent, unless a pass has chosen its codes such that they cancel within each output channel.
            if not node.inputs[0].is_constant:
                effects = batch.by_sample(torch.atleast_2d(effects)).flatten(1).sum(1)
            elif isinstance(node.quantizer, WeightQuantizer) and node.quantizer.has_offsets and effects.dim() > 1:
                effects = effects.movedim(node.quantizer.axis, 0).flatten(1).sum(1)
            powers[places[node]] += effects.square_().sum()

    Backward(graph, nodes, note).run(chosen)
    shares = reduced(powers / len(chosen))
    shares = shares if shares.any() else _local_noise(graph, nodes, chosen)
    found: dict[nn.Module, float] = defaultdict(float)
    for node, share in zip(nodes, shares.nan_to_num(0, 0, 0).tolist(), strict=True):
        found[node._operator] += share
    return found


def _chosen(graph: Graph, batches: Sequence[Batch]) -> list[Batch]:
    """Fewer for a large model, each of whose figures is a sum over far more weights."""
    for_a_sample = sum(map(products, all_layers(graph))) / example_samples(graph)
    count = min(_SAMPLES, max(_FEWEST_SAMPLES, int(_MOST_PRODUCTS / max(1, for_a_sample))))
    return leading((piece for batch in batches for piece in pieces(graph, batch, _AT_ONCE)), count)


def _errors(node: Operation, values: Tensor) -> Callable[[Rows], Tensor]:
    quantizer = node._operator
    return quantizer.errors(values) if isinstance(quantizer, WeightQuantizer) else lambda _: quantizer(values) - values


def _local_noise(graph: Graph, nodes: Sequence[Operation], batches: Sequence[Batch]) -> Tensor:
    powers = torch.zeros(2, len(nodes), device=graph.device)  # of each error, and of its signal

    def observe(index: int, values: Tensor, _: Batch) -> None:
        errors, read = _errors(nodes[index], values), row_reader(values)
        for rows in in_rows(values) if isinstance(nodes[index].quantizer, WeightQuantizer) else [...]:
            powers[:, index] += torch.stack([errors(rows).norm(), read(rows).norm()]).square()

    Executor(graph).observe(batches, {node.output: functools.partial(observe, i) for i, node in enumerate(nodes)})
    return torch.div(*reduced(powers))
