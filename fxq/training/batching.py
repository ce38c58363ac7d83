"""Serving all the quantizers of a training step together, since on a GPU their cost is that of launching kernels.

A quantizer asks the step for its result, and computes it alone if the step has none. That is so on the CPU, where small
tensors stay in the cache, and under `torch.compile`, which fuses by itself.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxq._support import internals
from fxq.ir import storage
from fxq.training.formulas import Formula
from fxq.training.fused import Grid, Operands, RoundActivation, Rows, can_fuse, grids_of, round_layers
from fxq.training.quantizers import Scaled, TrainableActivation, TrainableBias, TrainableWeight

DEVICE_TYPES = ("cuda",)
# A larger weight keeps the device busy for longer than a launch takes. A batch's size bounds its temporary tensors.
_LARGEST_WEIGHT, _LARGEST_BATCH = 1 << 22, 1 << 24
_ALIGNMENT = 64

_current_step: ContextVar["_Step | None"] = ContextVar("fxq_training_step", default=None)


@dataclass(eq=False)
class BatchedLayer:
    """From the model's own tensors to the weight, and the bias if it has a quantizer, that a layer computes with.

    Attributes:
        names: of those tensors in the graph. The first is the weight.
        alone: gives the results without a batch.
        operands: gives the `fields` of `Operands` that depend on those tensors.
        epsilon: that of the BatchNorm that is folded in, if one is.
        outputs: the names of the model's outputs that depend on the layer.
    """

    weight: TrainableWeight
    bias: TrainableBias | None
    names: list[str]
    alone: Formula
    operands: Formula
    fields: list[str]
    epsilon: float | None
    outputs: frozenset[str]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        step = None if torch.compiler.is_compiling() else _current_step.get()
        return (step and step.rounded(self, tensors)) or self.alone(tensors)

    def operands_from(self, tensors: Sequence[Tensor], grid: Grid) -> Operands:
        found: dict[str, Any] = dict.fromkeys(Operands._fields)
        found |= {name: getattr(self.weight, name) for name in ("offsets", "log_gain", "floor", "peaks")}
        found |= zip(self.fields, self.operands(tensors), strict=True)
        return Operands(**found | {"gained": grid.gained, "correction": self.bias and self.bias.correction})


def can_batch(quantizer: TrainableWeight) -> bool:
    shape, format = quantizer.offsets.shape, quantizer.format
    has_scale_per_row = len(quantizer.peaks) == quantizer.peaks.numel() == shape[0]
    return can_fuse(format) and format.symmetric and has_scale_per_row and 0 < shape.numel() <= _LARGEST_WEIGHT


def quantize_activation(quantizer: TrainableActivation, values: Tensor) -> Tensor:
    step = None if torch.compiler.is_compiling() else _current_step.get()
    grid = step.grids.get(quantizer) if step else None
    if grid is None or grid.gained.device != values.device or internals.may_be_recomputed():
        return quantizer(values)
    quantizer.observe(values := values.float())
    return RoundActivation.apply(values, quantizer.log_gain, grid, quantizer)


class Batching:
    """Knows which quantizers of a model can be served together. `paths` are those of the graph's tensors, by name."""

    def __init__(
        self, layers: Sequence[BatchedLayer], activations: Sequence[TrainableActivation], paths: Mapping[str, str]
    ) -> None:
        # With the sizes that divide best first, the weights of a batch start at the addresses that fast kernels need.
        layers = sorted(layers, key=lambda layer: -math.gcd(layer.weight.offsets.numel(), _ALIGNMENT))
        self._paths = {
            layer: [paths[name] for name in layer.names] for layer in layers if paths.keys() >= {*layer.names}
        }
        self._activations = [quantizer for quantizer in activations if can_fuse(quantizer.format)]
        self._rows: dict[tuple[Any, ...], Rows] = {}
        self._has_stepped = False

    def step(self, model: nn.Module) -> AbstractContextManager[None]:
        """Run one forward pass inside."""
        return nullcontext() if torch.compiler.is_compiling() or not torch.is_grad_enabled() else self._step(model)

    def lay_out(self, model: nn.Module) -> dict[BatchedLayer, "_Batch"]:
        """The batch of each layer that is in one. Nothing is computed until a layer asks."""
        ready, kinds = dict(self._ready_layers(model)), defaultdict[object, list[BatchedLayer]](list)
        for layer in ready:
            # Layers that serve different outputs may get separate backward passes, which must share nothing.
            kinds[layer.outputs, layer.weight.format, layer.weight.mode, layer.weight.base.device].append(layer)
        known, self._rows, batches = self._rows, {}, dict[BatchedLayer, _Batch]()
        for layers in (layers for kind in kinds.values() for layers in _in_batches(kind)):
            members = {layer: ready[layer] for layer in layers}
            weights = [tensors[0] for tensors in members.values()]
            key = *members, weights[0].device
            self._rows[key] = rows = known.get(key) or Rows(
                [weight.shape for weight in weights], [layer.epsilon for layer in members], weights[0].device
            )
            batches |= dict.fromkeys(members, _Batch(members, rows))
        return batches

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": {}}

    @contextmanager
    def _step(self, model: nn.Module) -> Iterator[None]:
        # DistributedDataParallel fails if a parameter that is in a batch is also in a reentrant checkpoint, and only a
        # step shows which are. FSDP2 collects a unit's gradients before the backward pass reaches the batch.
        batches, is_distributed = self.lay_out(model), dist.is_available() and dist.is_initialized()
        if batches and is_distributed and (not self._has_stepped or any(map(_is_sharded, model.modules()))):
            batches = {}
        by_device = defaultdict[torch.device, list[Scaled]](list)
        activations = (
            quantizer for quantizer in self._activations if _is_training(quantizer) and quantizer.log_gain.requires_grad
        )
        for quantizer in dict.fromkeys([*activations, *(layer.weight for layer in batches)]):
            by_device[quantizer.base.device].append(quantizer)
        grids = {
            quantizer: grid for quantizers in by_device.values() for quantizer, grid in grids_of(quantizers).items()
        }
        token = _current_step.set(step := _Step(batches, grids))
        try:
            yield
        finally:
            _current_step.reset(token)
        self._has_stepped |= model.training
        for layer in step.misfits:
            self._paths.pop(layer, None)

    def _ready_layers(self, model: nn.Module) -> Iterator[tuple[BatchedLayer, list[Tensor]]]:
        for layer, paths in self._paths.items():
            if _is_training(quantizer := layer.weight) and (layer.bias is None or layer.bias.training):
                try:
                    tensors = [storage.get(model, path) for path in paths]
                except AttributeError:  # a wrapper holds it elsewhere until the layer runs
                    continue
                is_whole = type(tensors[0]) is nn.Parameter and tensors[0].shape == quantizer.offsets.shape
                if is_whole and all(_is_beside(tensor, quantizer.base) for tensor in tensors):
                    yield layer, tensors


class _Batch(NamedTuple):
    """`members` has each layer's tensors."""

    members: Mapping[BatchedLayer, Sequence[Tensor]]
    rows: Rows


class _Step:
    """`misfits` are the layers that no batch can serve, such as those under activation checkpointing."""

    def __init__(self, batches: Mapping[BatchedLayer, _Batch], grids: Mapping[Scaled, Grid]) -> None:
        self._batches, self.grids, self.misfits = batches, grids, set[BatchedLayer]()
        self._stamps = {layer: _stamp(batch.members[layer]) for layer, batch in batches.items()}
        self._results: dict[BatchedLayer, Sequence[Tensor]] = {}

    def rounded(self, layer: BatchedLayer, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """None too if the model's code has changed or replaced the layer's tensors since the step began."""
        batch = self._batches.get(layer)
        if internals.may_be_recomputed() or (batch and _stamp(tensors) != self._stamps[layer]):
            self.misfits.add(layer)
            return None
        if batch and layer not in self._results:
            operands = [one.operands_from(stored, self.grids[one.weight]) for one, stored in batch.members.items()]
            results = round_layers(operands, batch.rows, layer.weight.format, layer.weight.mode)
            self._results.update(zip(batch.members, results, strict=True))
        return self._results.get(layer)


def _in_batches(layers: Sequence[BatchedLayer]) -> Iterator[list[BatchedLayer]]:
    ends = itertools.accumulate(layer.weight.offsets.numel() for layer in layers)
    for _, pairs in itertools.groupby(zip(ends, layers, strict=True), lambda pair: pair[0] // _LARGEST_BATCH):
        yield [layer for _, layer in pairs]


def _is_training(quantizer: Scaled) -> bool:
    is_served = quantizer.training and quantizer.enabled and quantizer.base.device.type in DEVICE_TYPES
    return is_served and _is_beside(quantizer.log_gain, quantizer.base)


def _is_beside(tensor: object, base: Tensor) -> bool:
    is_plain = isinstance(tensor, Tensor) and type(tensor) in (Tensor, nn.Parameter)
    return is_plain and (tensor.dtype, tensor.device) == (torch.float32, base.device)  # type: ignore[attr-defined]


def _is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard")


def _stamp(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), internals.writes_to(tensor)) for tensor in tensors]
