"""Loading the checkpoints of earlier releases.

Before fxq found the weights of cells, bags, einsum and the like, there were fewer quantizers. They are named after
their modules and numbered in order, so those of the new layers also rename older ones.
"""

import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layer_of
from fxq.ir.views import Operation
from fxq.planning.fixed_matrices import FIXED_MATRIX
from fxq.planning.ownership import input_sites
from fxq.training.quantizer_set import QuantizerSet, quantizer_name
from fxq.training.quantizers import Switchable, TrainableWeight

State = dict[str, Tensor]

_NEUTRAL = {"smoothing": torch.ones_like, "centre": torch.zeros_like}
_EDGE_BITS = 8
_ONE_BIT_FINER = 0.6  # about half the scale


class EarlierLayout:
    """A `load_state_dict` pre-hook. What such a checkpoint trained in float is switched off."""

    def __init__(self, graph: Graph, trainables: QuantizerSet) -> None:
        layers = [layer for layer in all_layers(graph) if not layer.is_decomposed]
        # By name: the trainables that may have had it, in order, each with how doubtful that is.
        self._candidates: dict[str, dict[nn.Module, int]] = {}
        self._seen: set[nn.Module] = set()
        readers: dict[nn.Module | None, Layer] = {layer.input.quantizer: layer for layer in reversed(layers)}
        for site in input_sites(graph):
            trainable, producer = trainables.of[site.quantizer], site.inputs[0].producer
            if reader := readers.get(site.quantizer):
                self._add(trainable, reader.op.module, "activation")
            else:
                self._add(trainable, producer.module if producer else "", "activation", _doubt(site))
        self._together: dict[object, set[nn.Module]] = {}  # smoothing ties a quantizer to the layers that read it
        for layer in (layer for layer in layers if layer.weight_quantizer):
            own = {"activation": layer.input.quantizer, "weight": layer.weight_quantizer, "bias": layer.bias_quantizer}
            for role, quantizer in own.items():
                if quantizer:
                    self._add(trainable := trainables.of[quantizer], layer.op.module, role)
                    self._together.setdefault(layer.input.quantizer or layer.op.name, set()).add(trainable)
        # Beside the new weights, a table may have become too small to be worth quantizing.
        tables = (layer for layer in layers if layer.kind == "embedding" and not layer.weight_quantizer)
        self._float_tables = {quantizer_name(layer.op.module, "weight") for layer in tables} - self._candidates.keys()
        fixed = [layer.op.module for layer in layers if layer.op._choice.reason == FIXED_MATRIX]
        self._fixed = {quantizer_name(owner, role) for owner in fixed for role in ("activation", "weight", "bias")}

    def __call__(self, model: nn.Module, state: State, prefix: str, *_: object) -> None:
        quantizers, prefix = model.get_submodule("quantizers"), f"{prefix}quantizers."
        for name, own in _by_quantizer(state, prefix).items():  # filter banks were once quantized
            if not hasattr(quantizers, name) and re.sub(r"_\d+$", "", name) in self._fixed:
                for key in own:
                    del state[f"{prefix}{name}.{key}"]
        saved = _by_quantizer(state, prefix)
        sources = dict(self._match(saved))
        if not self._is_earlier(quantizers, saved, sources):
            return
        misfits = {trainable for trainable, name in sources.items() if not _fits(trainable, saved[name])}
        misfits = misfits.union(*(group for group in self._together.values() if group & misfits))
        for name in {*sources.values(), *self._float_tables} & saved.keys():
            for key in saved[name]:
                del state[f"{prefix}{name}.{key}"]
        for name, trainable in quantizers.named_children():
            own = trainable.state_dict()
            if trainable in sources and trainable not in misfits:
                own = {key: fill(own[key]) for key, fill in _NEUTRAL.items() if key in own} | saved[sources[trainable]]
            elif trainable not in sources and isinstance(trainable, Switchable):
                own["_extra_state"][0] = False
            state.update({f"{prefix}{name}.{key}": value for key, value in own.items()})
        if names := [name for name, trainable in quantizers.named_children() if trainable in misfits]:
            warnings.warn(
                f"The checkpoint is from an earlier fxq, and its scales for {', '.join(names)} do not fit. These start "
                "again from calibration; the weights are loaded.",
                stacklevel=1,
            )

    def _add(self, trainable: nn.Module, owner: str, role: str, doubt: int = 0) -> None:
        if trainable not in self._seen:
            self._seen.add(trainable)
            self._candidates.setdefault(quantizer_name(owner, role), {})[trainable] = doubt

    def _match(self, saved: Collection[str]) -> Iterator[tuple[nn.Module, str]]:
        """The checkpoint tells how many quantizers had each name."""
        for name, doubts in self._candidates.items():
            numbered = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(1)))
            names = list(itertools.takewhile(saved.__contains__, numbered))
            likeliest = sorted(doubts, key=doubts.__getitem__)[: len(names)]
            yield from zip((trainable for trainable in doubts if trainable in likeliest), names, strict=False)

    def _is_earlier(self, quantizers: nn.Module, saved: Mapping[str, State], sources: Mapping[nn.Module, str]) -> bool:
        """Whether there are new weights, and the checkpoint has scales for just the others."""
        older = _weights(self._seen)
        in_checkpoint = {name for name, own in saved.items() if "offsets" in own} - self._float_tables
        has_new = len(_weights(quantizers.children())) > len(older)
        return has_new and bool(older) and in_checkpoint == {sources.get(trainable) for trainable in older}


def default_centres(model: nn.Module, state: State, prefix: str, *_: object) -> None:
    """A checkpoint that has smoothing factors but no centres was trained about zero."""
    for name, trainable in model.get_submodule("quantizers").named_children():
        if hasattr(trainable, "centre") and (factors := state.get(f"{prefix}quantizers.{name}.smoothing")) is not None:
            state.setdefault(f"{prefix}quantizers.{name}.centre", torch.zeros_like(factors))


def complete_model(deployed: Collection[str], model: nn.Module, state: State, prefix: str, *_: object) -> None:
    """One that held the captured tensors had those that are not saved by their modules, and none that nothing read."""
    marker = state.get(f"{prefix}_extra_state")
    if marker is None or marker.dim():
        return
    own, prefix = model.get_submodule("model"), f"{prefix}model."
    current = own.state_dict(keep_vars=True)
    for path, buffer in own.named_buffers():
        if path not in current and prefix + path in state:
            buffer.copy_(state.pop(prefix + path))
    first: dict[int, str] = {}
    for path, tensor in current.items():
        if first.setdefault(id(tensor), path) == path and path not in deployed:
            state.setdefault(prefix + path, tensor)


def _doubt(site: Operation) -> int:
    """For a quantizer that no older layer reads. It was there if a kernel ended in it, as convolutions mostly do."""
    producer = site.inputs[0].producer
    is_activation = producer and len(producer.inputs) == 1
    layer = layer_of(producer.inputs[0].producer if producer and is_activation else producer)
    if layer and not layer.is_decomposed and layer.kind == "conv":
        return 1
    return 3 if any(map(layer_of, site.output.consumers)) else 2


def _weights(trainables: Iterable[nn.Module]) -> list[nn.Module]:
    return [trainable for trainable in trainables if isinstance(trainable, TrainableWeight)]


def _by_quantizer(state: State, prefix: str) -> dict[str, State]:
    saved: dict[str, State] = {}
    for path, value in state.items():
        if path.startswith(prefix):
            name, _, key = path.removeprefix(prefix).partition(".")
            saved.setdefault(name, {})[key] = value
    return saved


def _fits(trainable: nn.Module, saved: State) -> bool:
    own = trainable.state_dict()
    if any(key not in own or own[key].squeeze().shape != value.squeeze().shape for key, value in saved.items()):
        return False
    # A layer that is no longer the first or last has lost its extra bits, and would clip at the old scale.
    is_narrow = "base" in saved and trainable.format.bits < _EDGE_BITS  # type: ignore[union-attr, operator]
    return not is_narrow or float(saved["base"].median()) > _ONE_BIT_FINER * float(own["base"].median())
