"""A quantized model that trains."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxq._support.distributed import has_peers, whole
from fxq._support.internals import tree_map_only
from fxq.api.mirroring import Mirror
from fxq.api.quantized import QuantizedModel
from fxq.capture.adapters import run_merged
from fxq.capture.skeleton import Skeleton
from fxq.capture.trial import device_of
from fxq.errors import check_choice
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.planning.overrides import lies_within, matching_modules
from fxq.training.captured import Captured
from fxq.training.checkpoints import EarlierLayout, complete_model, default_centres
from fxq.training.freezing import Deployment
from fxq.training.norms import NORM_MODES, follow_swaps, is_frozen, norms_of, set_frozen
from fxq.training.preparing import Preparation
from fxq.training.quantizer_set import QuantizerSet
from fxq.training.quantizers import SCALE_MODES, Switchable, TrainableActivation, follow_spans, take_spans


class TrainableModel(Mirror, QuantizedModel):
    """An ordinary module that trains with quantization in its forward pass. Get one from `fxq.prepare_qat`.

    Attributes:
        model: a copy of the user's model, of its own class, whose calls meet the quantizers.
        quantizers: holds the scales, whose parameters are all named `log_gain`.
    """

    def __init__(self, preparation: Preparation, calibrated: Graph, teacher: Graph, *, distributed: bool) -> None:
        nn.Module.__init__(self)  # the base's would register a graph, and with it each parameter a second time
        trainables, frozen = QuantizerSet(calibrated), preparation.frozen_layers()
        self._deployment = Deployment(preparation.unfolded, calibrated, trainables, preparation.paths)
        (self.model, self._batching), self.quantizers = preparation.attached(calibrated, trainables), nn.Module()
        for name, trainable in trainables.named():
            storage.put(self.quantizers, storage.free_path(self.quantizers, name), trainable)
        self.sqnr, self._teacher = None, [teacher.requires_grad_(False)]
        self._owners = trainables.owners
        self._frozen = [
            trainable for trainable, owners in trainables.owners.items() if owners and frozen.issuperset(owners)
        ]
        self._float_type = _float_type(teacher)
        self._deployment.note_modules(self.model)
        self.model.register_forward_pre_hook(_adopt_adapters)
        self.model.register_forward_hook(_Averaging(self.quantizers, distributed))
        self.register_state_dict_post_hook(_without_tied)
        for hook in (EarlierLayout(calibrated, trainables), default_centres, _with_tied):
            self.register_load_state_dict_pre_hook(hook)
        self.register_load_state_dict_pre_hook(functools.partial(complete_model, {*self._deployment.paths.values()}))
        follow_swaps(self)
        self._mirror()

    @property
    def graph(self) -> Graph:  # type: ignore[override]
        """A snapshot of the model as it would be deployed now."""
        return self._freeze()[0]

    @property
    def teacher(self) -> Graph:
        """The float model as it was before training, in eval mode. It is not in `parameters()` or `state_dict()`."""
        return self._teacher[0]

    def configure(
        self,
        modules: str | type = "*",
        *,
        enabled: bool | None = None,
        scales: str | None = None,
        batch_norm: str | None = None,
    ) -> Self:
        """Change how training goes on. The settings are saved in `state_dict()`.

        Args:
            modules: a path pattern or a type, as in `overrides`. A layer owns the quantizers of its weight and input.
            enabled: whether to quantize at all. What is switched off exports as float.
            scales: "learned", "averaged" (observers follow a moving average) or "frozen".
            batch_norm: "frozen" or "updated".

        Returns:
            This model.

        Raises:
            FxqError: if `modules` matches nothing, or a mode is unknown.
        """
        matched = matching_modules(self.teacher._module_types, modules)
        if scales is not None:
            check_choice("kind of scales", scales, SCALE_MODES)
        if batch_norm is not None:
            check_choice("batch_norm mode", batch_norm, NORM_MODES)
            for path, norm in self._norms().items():
                if modules == "*" or lies_within(path, matched):
                    set_frozen(norm, batch_norm == "frozen")
        for trainable, owners in self._owners.items():
            if isinstance(trainable, Switchable) and (
                modules == "*" or any(lies_within(path, matched) for path in owners)
            ):
                trainable.enabled = trainable.enabled if enabled is None else bool(enabled)
                trainable.set_mode(scales or trainable.mode)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._batching.step(self.model):
            if self._float_type is None:
                return self.model(*args, **kwargs)
            given, returned = self._float_type
            args, kwargs = _cast((args, kwargs), given, torch.float32)
            return _cast(self.model(*args, **kwargs), torch.float32, returned)

    def train(self, mode: bool = True) -> Self:
        run_merged(self.model)  # a compiled model would never find new adapters by itself
        return super().train(mode)

    def get_extra_state(self) -> Tensor:
        """Whether each norm updates. The first entry only keeps the tensor from being empty."""
        return torch.tensor([True, *(not is_frozen(norm) for norm in self._norms().values())])

    def set_extra_state(self, state: Tensor) -> None:
        norms = self._norms().values()
        updates = state.tolist()[1:] if state.dim() else [bool(state)] * len(norms)  # once, one entry stood for all
        for norm, is_updated in zip(norms, updates, strict=False):
            set_frozen(norm, not is_updated)

    def __repr__(self) -> str:
        return f"TrainableModel({self.teacher.name} for {self.target})"

    def _start(self, *, scales: str, batch_norm: str) -> Self:
        """What the user has frozen stays so."""
        held = [norm for norm in self._norms().values() if self.model.training and not norm.training]
        self.configure(scales=scales, batch_norm=batch_norm)
        for norm in held:
            set_frozen(norm, True)
        for trainable in self._frozen:
            if isinstance(trainable, Switchable):
                trainable.set_mode("frozen")
        self._batching.lay_out(self.model)  # or the first step would
        return self

    def _norms(self) -> dict[str, nn.Module]:
        return {"": self.model} if isinstance(self.model, Captured) else norms_of(self.model)

    @property
    def _planned(self) -> Graph:
        return self._deployment.calibrated

    def _freeze(self) -> tuple[Graph, Graph]:
        return self._deployment.freeze(self.model, device_of(self.quantizers))

    def _snapshot(self) -> tuple[Graph, Skeleton | None]:
        frozen, in_float = self._freeze()
        is_sharded = any(whole(is_updated) is not is_updated for is_updated in self.quantizers.parameters())
        return frozen, None if is_sharded else Skeleton.of(self.model, frozen, in_float)

    def _deployed(self) -> QuantizedModel:
        graph, skeleton = self._snapshot()
        deployed = QuantizedModel(graph)
        deployed._skeleton = skeleton
        return deployed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.teacher._apply(fn)
        return super()._apply(fn, recurse)


class _Averaging:
    """A hook that lets averaged scales follow their spans: once a step, and alike on every rank."""

    def __init__(self, quantizers: nn.Module, across_ranks: bool) -> None:
        self._observers = [child for child in quantizers.children() if isinstance(child, TrainableActivation)]
        self._across_ranks = across_ranks

    def __call__(self, *_: object) -> None:
        by_device: dict[torch.device, list[TrainableActivation]] = {}
        for observer in self._observers:
            if observer.training and observer.enabled and observer.mode == "averaged":
                by_device.setdefault(observer.span.device, []).append(observer)
        for observers in by_device.values():
            spans = take_spans(observers)
            if self._across_ranks and has_peers():
                dist.all_reduce(spans, dist.ReduceOp.MAX)
            follow_spans(observers, spans)


def _adopt_adapters(model: nn.Module, _: object) -> None:
    """They may be added at any time."""
    if not torch.compiler.is_compiling():
        run_merged(model)


def _float_type(graph: Graph) -> tuple[torch.dtype, torch.dtype] | None:
    """That of the model's inputs and of its outputs, unless both are float32."""
    ends = (
        next(
            (value.dtype for value in side.values() if value.is_tensor and value.dtype.is_floating_point), torch.float32
        )
        for side in (graph.inputs, graph.outputs)
    )
    given, returned = ends
    return None if given == returned == torch.float32 else (given, returned)


def _cast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)


def _tied(model: nn.Module) -> dict[str, str]:
    """For each further path of a tensor, its first."""
    first: dict[int, str] = {}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {path: first[id(tensor)] for path, tensor in named if first.setdefault(id(tensor), path) != path}


def _without_tied(model: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """safetensors refuses to write a tensor twice."""
    for path in _tied(model):
        state.pop(prefix + path, None)


def _with_tied(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for path, first in _tied(model).items():
        if prefix + first in state:
            state.setdefault(prefix + path, state[prefix + first])
