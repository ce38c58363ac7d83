"""One pass over the batches, and scales for every quantizer."""

import bisect
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Set
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import failing_together
from fxq._support.progress import track
from fxq._support.threads import exclusively
from fxq.calibration.discarded import coverable_range, useful_range, without_masks
from fxq.calibration.ranges import METHODS, weight_range
from fxq.calibration.statistics import Recorder, Statistics
from fxq.errors import FxqError, check_choice, some
from fxq.execution.batches import Batch, samples_in
from fxq.execution.executor import Executor, Observer, Observers, together
from fxq.execution.sample import batches_from, pieces, samples_at_once
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.queries import locate
from fxq.ir.views import Operation, Variable, quantizer_node_of
from fxq.numerics.pairs import is_quick_to_search, unbiased_scale
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

_MOST_IDLE_RUNS = 2
_MOST_UNCHECKED = 32  # batches, whose peaks are looked at together, as each step costs a kernel


@exclusively()
def calibrate(graph: Graph, batches: Iterable[Any], *, ranges: str = "minmax") -> None:
    """Give every quantizer of a placed graph its scale, from one pass of the float model over `batches`.

    Args:
        ranges: "minmax", "percentile", "mse" or "kl". With "mse", weights below 8 bits are clipped too.

    Raises:
        FxqError: if a batch does not fit the graph, or leads to NaN or infinity.
    """
    recalibrate(graph, batches_from(graph, batches), ranges, keeps_unreached=False)


def recalibrate(
    graph: Graph,
    batches: Iterable[Batch],
    ranges: str = "minmax",
    *,
    keeps_unreached: bool = True,
    settled: Set[object] = frozenset(),
) -> None:
    calibrator = Calibrator(graph, ranges, settled)
    for batch in track(batches, "Calibrating"):
        calibrator.observe(batch)
    calibrator.finish(keeps_unreached=keeps_unreached)


class Calibrator:
    """The quantizers that are `settled` keep their scales, and the graph then runs only as far as the others need."""

    def __init__(self, graph: Graph, ranges: str, settled: Set[object] = frozenset()) -> None:
        check_choice("range method", ranges, METHODS)
        self._ranges, self._settled = ranges, settled
        self._recorders: dict[str, Recorder] = {}
        self._peaks = torch.zeros(1, device=graph.device)
        self._finite_samples = torch.zeros_like(self._peaks, dtype=torch.int64)
        self._unchecked, self._batch_starts = list[Tensor](), [0]
        self._idle_runs = itertools.count()
        self._attach(graph)

    def move_to(self, graph: Graph) -> bool:
        """Go on with another capture of the same model. Returns False if its quantizers are not the same."""
        names = set(self._recorders)
        self._count_finite()
        self._attach(graph)
        return names == set(self._recorders)

    def observe(self, batch: Batch, others: Observers | None = None) -> Tensor | None:
        """Returns the peak of each sample in each tensor that is observed, with a row for each sample.

        Where there is nothing to measure, as for a language model's weights alone, a few runs show that it fits.
        """
        is_idle = not (others or self._sets_ranges or any(tensor.is_floating_point() for tensor in batch.inputs))
        if is_idle and next(self._idle_runs) >= _MOST_IDLE_RUNS:
            return None
        size, observers = samples_at_once(self._graph, batch), together(self.observers, others or {})
        found = [self._peaks_in(piece, observers) for piece in pieces(self._graph, batch, size)]
        if not self._recorders:
            return None
        peaks = torch.cat(found) if len(found) > 1 else found[0]
        self._unchecked.append(peaks)
        self._batch_starts.append(self._batch_starts[-1] + len(peaks))
        if len(self._unchecked) >= _MOST_UNCHECKED:
            self._count_finite()
        return None if is_idle else peaks

    def _peaks_in(self, batch: Batch, observers: Observers) -> Tensor:
        if self._settled:
            self._executor.observe([batch], observers)
        else:
            self._executor(batch, observers)
        if not (ends := [end.expand(samples_in(batch)) for one in self._recorders.values() for end in one.latest]):
            return self._peaks
        return torch.linalg.vector_norm(torch.stack(ends, 1).float().unflatten(1, (-1, 2)), math.inf, dim=2)

    def finish(self, *, keeps_unreached: bool = False) -> None:
        """`keeps_unreached` is for training, whose checkpoints must fit whatever the batches."""
        self._drop_unreached(self.set_activation_ranges(), keeps_unreached)
        layers = all_layers(self._graph)
        for layer in (layer for layer in layers if layer.weight_quantizer not in self._settled):
            fit_weight(layer, clip=self._ranges == "mse")
        make_room_for_biases(layers)

    def set_activation_ranges(self) -> list[Operation]:
        """Returns the quantizers that no value has reached."""
        with failing_together():
            self.check_finite()
        nodes = [node for node in activation_quantizer_nodes(self._graph) if node.quantizer not in self._settled]
        seen = {node: self._recorders[self._keys[node.inputs[0]]].statistics().of_all_ranks() for node in nodes}
        covered: dict[ActivationQuantizer, list[Statistics]] = {}
        for node, statistics in seen.items():
            covered.setdefault(node._operator, []).append(statistics.within(*coverable_range(node)))
        for quantizer, records in covered.items():
            _set_range(quantizer, functools.reduce(operator.add, records), self._ranges)
        return [node for node in nodes if not seen[node].has_values]

    def _drop_unreached(self, unreached: list[Operation], only_tell: bool) -> None:
        """A range that no value has shaped is a guess, as for an expert that no token chose."""
        graph = self._graph
        layers = [layer for layer in all_layers(graph) if quantizer_node_of(layer.input) in unreached]
        if layers and not any(note.startswith("Calibration never") for note in graph._notes):
            result = "the range of their input is a guess" if only_tell else "their input stays float"
            graph._notes.append(f"Calibration never reached {some(layer.name for layer in layers)}, so {result}.")
        if not only_tell and unreached:
            for layer in layers:
                if biases := layer.bias_quantizer:
                    biases.sources = None
            for node in unreached:
                graph.remove(node)
            graph._adopt(graph.plan)

    def _attach(self, graph: Graph) -> None:
        self._graph, self._sets_ranges = graph, bool(activation_quantizer_nodes(graph))
        nodes = (op for op in graph.operations.values() if op.quantizer not in self._settled)
        self._quantized = {
            op.inputs[0] for op in nodes if isinstance(op.quantizer, ActivationQuantizer | DynamicQuantizer)
        }
        ends = () if self._settled else (*graph.inputs.values(), *graph.outputs.values())
        observed = sorted({*self._quantized, *(end for end in ends if end.is_tensor and end.dtype.is_floating_point)})
        # Names shift when another capture adds arithmetic on sizes; the order of the observed values does not.
        self._keys = {v: f"{index}:{v.producer and v.producer.module}" for index, v in enumerate(observed)}
        ranged = {op.inputs[0] for op in activation_quantizer_nodes(graph)} if self._ranges != "minmax" else set()
        self._recorders = {
            key: self._recorders.get(key) or Recorder(graph.device, histogram=variable in ranged)
            for variable, key in self._keys.items()
        }
        # Infinity is fine in an input or an output, as in a mask, unless that is quantized.
        limits = [torch.finfo(torch.float32).max if variable in self._quantized else math.inf for variable in observed]
        self._limits = torch.tensor(limits, device=graph.device)
        self.observers = {variable: self._observer(variable) for variable in observed}
        self._executor = Executor(graph)

    def _observer(self, variable: Variable) -> Observer:
        recorder = self._recorders[self._keys[variable]]
        floor = useful_range(node.output)[0] if (node := variable.sole_consumer) and node.quantizer else -math.inf
        # Once channels are rescaled, each has a floor of its own.
        floors = floor if isinstance(floor, Tensor) and floor.amin() < floor.amax() else None
        unmasked = without_masks(variable)

        def observe_range(values: Tensor, batch: Batch) -> None:
            values = unmasked(values) if floors is None else values.maximum(floors)
            # NaN in the padding of an input would reach real positions through attention.
            recorder.update(batch.by_sample(batch.without_padding(values) if variable.producer else values))

        def observe_end(values: Tensor, batch: Batch) -> None:
            recorder.update(batch.by_sample(values))

        return observe_range if variable in self._quantized else observe_end

    def _count_finite(self) -> None:
        """For each tensor, the samples before its first fault."""
        if self._unchecked:
            so_far = torch.cat(self._unchecked).maximum(self._peaks).cummax(0).values
            self._finite_samples = self._finite_samples + (so_far <= self._limits).sum(0)
            self._peaks, self._unchecked = so_far[-1], []

    def check_finite(self) -> None:
        """A model may fill in the NaNs of an input. So one is blamed only for a fault further on, in the same batch."""
        self._count_finite()
        batches = [bisect.bisect(self._batch_starts, count) - 1 for count in self._finite_samples.tolist()]
        records = zip(batches, self._peaks.tolist(), self._limits.tolist(), self._keys, strict=False)
        faults = [(batch, peak, variable) for batch, peak, limit, variable in records if not peak <= limit]
        shows_nan = any(variable.producer for variable in self._keys)
        if spoilt := [batch for batch, _, v in faults if v.producer or v in self._quantized or not shows_nan]:
            batch, peak, variable = next(fault for fault in faults if fault[0] == min(spoilt))
            where = (
                f"the output of {locate(variable.producer)}" if variable.producer else f"the input {variable.name!r}"
            )
            way_out = (
                "Repair or drop that batch"
                if math.isnan(peak)
                else "Repair that batch, or keep the layer that reads it float with overrides"
            )
            raise FxqError(
                f"There is {'NaN' if math.isnan(peak) else 'infinity'} in {where}, first in batch "
                f"{batch} (counting from 0). {way_out}."
            )


def activation_quantizer_nodes(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations.values() if isinstance(op.quantizer, ActivationQuantizer)]


def free_quantizer_nodes(graph: Graph) -> list[Operation]:
    """Those whose range is theirs alone to change."""
    nodes = activation_quantizer_nodes(graph)
    uses = Counter(node.quantizer for node in nodes)
    return [node for node in nodes if uses[node.quantizer] == 1 and not node.quantizer.fixed]  # type: ignore[union-attr]


def _set_range(quantizer: ActivationQuantizer, statistics: Statistics, ranges: str) -> None:
    # Clipping buys finer steps, but a float format's steps follow the value, not the range.
    low, high = METHODS[ranges if quantizer.format.element.is_uniform else "minmax"](statistics, quantizer.format)
    # A tensor that was always zero gets an ordinary scale: a vanishing one would leave no room for the next bias.
    quantizer.set_range(*torch.stack([low, high.where(high.clamp(min=0) > low.clamp(max=0), 1.0)]).to(quantizer.scale))


def fit_weight(layer: Layer, *, clip: bool) -> None:
    if quantizer := layer.weight_quantizer:
        rows, format = quantizer.grouped(layer.weight.value), quantizer.format
        quantizer.set_range(*weight_range(rows, format, clip=clip))
        if _wants_unbiased_scale(layer) and is_quick_to_search(layer.weight.shape):
            quantizer.scale = unbiased_scale(layer.weight.value, quantizer.scale)


def _wants_unbiased_scale(layer: Layer) -> bool:
    quantizer = layer.weight_quantizer
    is_free = quantizer is not None and quantizer.format.has_free_channel_scales
    return is_free and layer.kind == "conv" and not layer.is_helper and layer.op._choice.saturates


def make_room_for_biases(layers: Iterable[Layer]) -> None:
    for layer in layers:
        if layer.bias and (quantizer := layer.bias_quantizer):
            quantizer.make_room(layer.bias.value)
