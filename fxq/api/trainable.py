"""A quantized model that trains."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxq._support.distributed import has_peers
from fxq._support.internals import tree_map_only
from fxq._support.threads import exclusively
from fxq.api.checkpoint_migration import Migration, complete_model
from fxq.api.mirroring import Mirror
from fxq.api.quantized import QuantizedModel
from fxq.api.rehearsing import refusal_of
from fxq.backends.pytorch.models import convert
from fxq.capture.adapters import base_model, run_merged
from fxq.capture.skeleton import Skeleton
from fxq.capture.trial import device_of
from fxq.errors import FxqError, check_choice, warn
from fxq.ir.graph import Graph
from fxq.modules.hollowing import HollowModel
from fxq.modules.tying import omit_tied, restore_tied
from fxq.planning.overrides import lies_within, matching_modules
from fxq.training.captured import Captured
from fxq.training.checkpoints import PLAN_KEY, WEIGHTS_ALONE, StoredPlan
from fxq.training.freezing import freeze, without_weights
from fxq.training.norms import NORM_MODES, follow_swaps, is_frozen, norms_of, set_frozen
from fxq.training.preparing import Preparation
from fxq.training.quantizer_set import QuantizerSet
from fxq.training.quantizers import SCALE_MODES, Scaled, Switchable, TrainableActivation, follow_spans, take_spans
from fxq.training.stripping import stripped, take_paths


class TrainableModel(Mirror, QuantizedModel):
    """An ordinary module that trains with quantization in its forward pass. Get one from `fxq.prepare_qat`.

    Attributes:
        model: a copy of the user's model, of its own class, whose calls meet the quantizers.
        quantizers: holds the scales, whose parameters are all named `log_gain`.
    """

    def __init__(
        self, preparation: Preparation, calibrated: Graph, teacher: Graph, migration: Migration, *, distributed: bool
    ) -> None:
        nn.Module.__init__(self)  # the base's would register a graph, and with it each parameter a second time
        self._preparation, self._migration, self._averaging = preparation, migration, _Averaging(distributed)
        self.model, self.sqnr = preparation.settle(calibrated.device), None
        self._teacher, self._float_type = [teacher.requires_grad_(False)], _float_type(teacher)
        self._attach(calibrated, QuantizerSet(calibrated))
        self.model.register_forward_pre_hook(_adopt_adapters)
        self.model.register_forward_hook(self._averaging)
        self.register_state_dict_post_hook(omit_tied)
        completion = functools.partial(complete_model, {*preparation.paths.values()})
        for hook in (TrainableModel._restore_plan, restore_tied, completion):
            self.register_load_state_dict_pre_hook(hook)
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
        for trainable, owners in self.quantizers.owners.items():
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

    def convert(self) -> nn.Module:
        graph, skeleton, model = self._stripped()
        converted = convert(graph, skeleton, HollowModel.of(model, graph))
        narrow = [dtype for dtype in self._float_type or () if dtype != torch.float32]
        return converted.to(narrow[0]) if narrow and not skeleton else converted  # it has trained in float32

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
        frozen = self._preparation.frozen_layers()
        for trainable, owners in self.quantizers.owners.items():
            if isinstance(trainable, Switchable) and owners and frozen.issuperset(owners):
                trainable.set_mode("frozen")
        self._batching.lay_out(self.model)  # or the first step would
        if not (self._averaging.across_ranks and has_peers() and dist.get_rank()):
            self._rehearse()
        return self

    def _rehearse(self) -> None:
        generates = getattr(self.model, "generation_config", None) is not None
        if refusal := refusal_of(self.export, self._backend, prefers_folder=generates):
            warn(f"This model will train, but export will refuse it. {refusal}", UserWarning)

    def _attach(self, calibrated: Graph, quantizers: QuantizerSet) -> None:
        self._batching = self._preparation.attach(calibrated, quantizers.eval())
        self.quantizers, self._calibrated = quantizers.train(self.training), [without_weights(calibrated)]
        self._averaging.observers = [child for child in quantizers.children() if isinstance(child, TrainableActivation)]

    @exclusively()
    @torch.inference_mode(False)
    @torch.no_grad()
    def _restore_plan(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Before a `state_dict` loads, take the quantizers that it is for. Other mismatches are left to PyTorch."""
        prefix, present = f"{prefix}quantizers.", self.quantizers.get_extra_state()
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        state.setdefault(prefix + PLAN_KEY, present)
        stored = StoredPlan.decode(saved[PLAN_KEY]) if PLAN_KEY in saved else None
        if not (stored := stored or self._migration.plan(self.teacher, self._planned, self.quantizers, saved)):
            return
        is_alike = stored.quantizes_like(StoredPlan.decode(present))
        if (is_alike and self.quantizers.fits(saved)) or self._rebuild(stored, saved):
            state[prefix + PLAN_KEY] = stored.encode()
        elif PLAN_KEY in saved and not is_alike:
            raise FxqError(f"The checkpoint's scales do not fit {self.teacher.name}, or some are lost. {WEIGHTS_ALONE}")

    def _rebuild(self, stored: StoredPlan, saved: dict[str, Tensor]) -> bool:
        """Returns whether the quantizers of the plan fit their saved state. If not, nothing has changed."""
        graph = self.teacher._fork()
        graph._sample, graph._extremes = self._planned._sample, self._planned._extremes
        stored.insert_into(graph, self._backend)
        (quantizers := QuantizerSet(graph)).add_vectors(saved)
        if not quantizers.fits(saved):
            return False
        if self._is_sharded:
            raise FxqError("The checkpoint has other quantizers than this model. Load it before you shard the model.")
        quantizers.load_state_dict(saved, strict=False)
        earlier = dict(self.quantizers.named_children())
        self._attach(graph, quantizers)
        for name, new in quantizers.named_children():  # so that an optimizer goes on with those that stay
            old = earlier.get(name)
            if isinstance(old, Scaled) and isinstance(new, Scaled) and old.base.shape == new.base.shape:
                new.log_gain = old.to(new.base.device).log_gain
        return True

    @property
    def _is_sharded(self) -> bool:
        return any(hasattr(parameter, "full_tensor") for parameter in self.parameters())

    def _norms(self) -> dict[str, nn.Module]:
        return {"": self.model} if isinstance(self.model, Captured) else norms_of(self.model)

    @property
    def _planned(self) -> Graph:
        return self._calibrated[0]

    @exclusively()
    @torch.no_grad()
    def _freeze(self) -> tuple[Graph, Graph]:
        """The quantized graph with the model's present values, and the float one that it has them from."""
        current = self._preparation.float_graph(self.model, device_of(self.quantizers))
        return freeze(self._planned, current, self.quantizers), current

    def _snapshot(self) -> tuple[Graph, Skeleton | None]:
        return self._stripped()[:2]

    def _stripped(self) -> tuple[Graph, Skeleton | None, nn.Module | None]:
        """The frozen graph, and the plain model that it stands for, if that has code."""
        frozen, in_float = self._freeze()
        if isinstance(self.model, Captured):
            return frozen, None, None
        model = stripped(self.model, (_adopt_adapters, self._averaging))
        if base_model(self.model) is not self.model:
            for graph in (frozen, in_float):
                take_paths(graph, self.model, model)
        return frozen, Skeleton.of(model, frozen, in_float), model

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

    def __init__(self, across_ranks: bool) -> None:
        self.observers: list[TrainableActivation] = []
        self.across_ranks = across_ranks

    def __call__(self, *_: object) -> None:
        by_device: dict[torch.device, list[TrainableActivation]] = {}
        for observer in self.observers:
            if observer.training and observer.enabled and observer.mode == "averaged":
                by_device.setdefault(observer.span.device, []).append(observer)
        for observers in by_device.values():
            spans = take_spans(observers)
            if self.across_ranks and has_peers():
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
