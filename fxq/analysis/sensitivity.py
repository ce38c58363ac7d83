"""The error at the model's output that some quantizers cause when no other acts."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, fx, nn

from fxq._support.distributed import reduced
from fxq._support.progress import track
from fxq.calibration.feeds import Feed
from fxq.calibration.fidelity import compared, decibels, noise_share
from fxq.calibration.running import Runner, release_weights
from fxq.ir import storage, wiring
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.refine.lockstep import Lockstep, steps_of

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Error:
    """How far quantized values lie from float ones. `sqnr` is in dB, and infinite where they are equal."""

    sqnr: float
    cosine: float
    mse: float

    @staticmethod
    def _of(totals: Tensor) -> "Error":
        """From the `moments` of each of several tensors."""
        signal, noise, power, count = totals.sum(0).tolist()
        cosine = (signal + power - noise) / 2 / math.sqrt(signal * power) if signal * power else float(signal == power)
        return Error(decibels(noise_share(totals[:, :2].tolist())), min(cosine, 1.0), noise / max(count, 1))


def moments(reference: Tensor, actual: Tensor) -> Tensor:
    """The power of the signal, of the noise and of `actual`, and the number of values."""
    if reference.shape != actual.shape:  # the size depends on data
        return reference.new_zeros(4)
    rows = torch.stack([reference, reference - actual, actual, torch.ones_like(actual)])
    return rows.where(reference.isfinite(), 0).square().sum(1)


def errors_alone(graph: Graph, feeds: Sequence[Feed], groups: Mapping[K, set[nn.Module]]) -> dict[K, Error]:
    """For each group of quantizers. What lies before a group is computed once for all."""
    steps, run = steps_of(graph), Runner(graph)
    references = [compared(run(feed), feed) for feed in feeds]
    first_step = {
        storage.get(graph.module, node.target): index
        for index, node in reversed(list(enumerate(steps)))
        if node.op == "call_module"
    }
    starts = {key: min(map(first_step.__getitem__, group), default=len(steps)) for key, group in groups.items()}
    outputs = wiring.nodes_in((graph.module.graph.output_node().args, {}))
    lockstep, done, found = Lockstep(graph, feeds, quantized=False), 0, {}
    for key in track(sorted(starts, key=starts.__getitem__), "Measuring layers"):
        lockstep.advance(steps[done : (done := starts[key])])
        branch = lockstep.fork(groups[key])
        branch.advance(steps[done:])
        found[key] = _error(references, branch, outputs, graph)
        release_weights(graph)
    return found


def _error(references: list[list[Tensor]], branch: Lockstep, outputs: list[fx.Node], graph: Graph) -> Error:
    each = []
    for wanted, values, feed in zip(references, branch.values, branch.feeds, strict=True):
        actual = compared([values[node] for node in outputs], feed)
        each.append(torch.stack([moments(*pair) for pair in zip(wanted, actual, strict=True)]))
    return Error._of(reduced(torch.stack(each).sum(0)))


def quantized_layers(graph: Graph) -> dict[Operation, list[Layer]]:
    found = defaultdict(list)
    for layer in all_layers(graph):
        if layer.weight_quantizer:
            found[layer.op].append(layer)
    return dict(found)


def stored_quantizers(layers: Sequence[Layer]) -> set[nn.Module]:
    """Those of weights and biases."""
    return {own for layer in layers for own in (layer.weight_quantizer, layer.bias_quantizer) if own}


def input_sites(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations.values() if isinstance(op.quantizer, ActivationQuantizer | DynamicQuantizer)]


def readers_of(site: Operation, layers: Mapping[Operation, list[Layer]]) -> list[Operation]:
    """The layers whose input lies on the grid of `site`."""
    found, waiting = [], site.children
    while waiting:
        if (op := waiting.pop()) in layers:
            found += [op] if layers[op][0].input.quantizer is site.quantizer else []
        elif not op.quantizer and op.output.quantizer is site.quantizer:
            waiting += op.children
    return found


def nearest_writer(site: Operation, layers: Mapping[Operation, list[Layer]]) -> Operation | None:
    """The latest layer upstream of `site`."""
    op: Operation | None = site
    while op and op not in layers:
        op = max(op.parents, default=None)
    return op
