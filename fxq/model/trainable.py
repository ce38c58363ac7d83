"""A quantized model that trains."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxq._support.distributed import has_peers
from fxq.capture.batches import LABEL_KEYS
from fxq.errors import FxqError, check_choice
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.views import Owner
from fxq.model.quantized import QuantizedModel
from fxq.quant.overrides import lies_within, matching_modules
from fxq.targets.target import Target
from fxq.training.baking import bake
from fxq.training.checkpoints import EarlierLayout, quantizer_name
from fxq.training.quantizers import SCALE_MODES, Switchable, TrainableActivation, TrainableBias, TrainableWeight
from fxq.training.transplant import Transplant
from fxq.training.variants import Variant

NORM_MODES = ("frozen", "updated")


class TrainableModel(QuantizedModel):
    """An ordinary module that trains with quantization in its forward pass. Get one from `fxq.prepare_qat`.

    Attributes:
        model: holds the parameters and buffers of the user's model, under their own paths.
        quantizers: holds the scales, whose parameters are all named `log_gain`.
    """

    def __init__(
        self,
        variants: Mapping[Variant, Graph],
        transplant: Transplant,
        paths: Mapping[str, str],
        teacher: Graph,
        target: Target,
    ) -> None:
        nn.Module.__init__(self)  # the base's would register a graph, and with it each parameter a second time
        self.model, self.quantizers = nn.Module(), nn.Module()
        self.sqnr = None
        self._target, self._variants, self._teacher = target, dict(variants), [teacher.requires_grad_(False)]
        self._updates_norms, self._averages_ranks = any(variant.updates_norms for variant in variants), False
        self._owners = transplant.owners
        self._links: list[tuple[Owner, str, str]] = [
            (graph, variable.name, f"model.{paths[variable.name]}")
            for graph in variants.values()
            for variable in graph.variables.values()
            if variable.is_parameter and variable.name in paths
        ]
        order = {f"model.{path}": index for index, path in enumerate(paths)}
        for graph, name, path in sorted(self._links, key=lambda link: order[link[2]]):
            storage.put(self, path, storage.get(graph.module, name))
        for twin, owners in transplant.owners.items():
            role = {TrainableWeight: "weight", TrainableBias: "bias"}.get(type(twin), "activation")
            name = quantizer_name(next(iter(owners), ""), role)
            storage.put(self.quantizers, storage.free_path(self.quantizers, name), twin)
        twin_paths = {twin: path for path, twin in self.named_modules()}
        for vector, twin, name in transplant.smoothings:
            if not vector._is_removed:
                storage.put(twin, name, vector.value)
                self._links.append((vector.graph, vector.name, f"{twin_paths[twin]}.{name}"))
        self._link()
        self.register_load_state_dict_pre_hook(EarlierLayout(transplant))
        self.register_load_state_dict_pre_hook(_default_centres)
        self.register_load_state_dict_post_hook(_relink)
        self.forward = functools.partial(TrainableModel.forward, self)  # type: ignore[method-assign]
        # Without `**kwargs`, or the transformers Trainer would pass arguments that were not captured.
        parameters = dataclasses.replace(teacher._signature.parameters, more_keywords=False)
        self.forward.__signature__ = parameters.as_python()  # type: ignore[attr-defined]

    @property
    def graph(self) -> Graph:  # type: ignore[override]
        """A snapshot of the model as it would be deployed now."""
        baked = bake(self._variants[Variant()])
        baked._adopt(self._target._plan(baked))
        return baked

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
            batch_norm: "frozen" or "updated", for the whole model.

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
            if modules != "*" or (batch_norm == "updated" and not any(key.updates_norms for key in self._variants)):
                raise FxqError("batch_norm is set for the whole model, after prepare_qat(..., batch_norm='updated').")
            self._updates_norms = batch_norm == "updated"
        for twin, owners in self._owners.items():
            if isinstance(twin, Switchable) and (modules == "*" or any(lies_within(path, matched) for path in owners)):
                twin.enabled = twin.enabled if enabled is None else bool(enabled)
                twin.set_mode(scales or twin.mode)
        return self

    def forward(self, *args: Any, labels: Any = None, **kwargs: Any) -> Any:
        # The parameter is spelled out because the transformers Trainer looks for it on the class.
        kwargs = kwargs if labels is None else {**kwargs, "labels": labels}
        has_labels = Variant(labelled=True) in self._variants and any(kwargs.get(key) is not None for key in LABEL_KEYS)
        result = self._variants[Variant(self.training, has_labels, self.training and self._updates_norms)](
            *args, **kwargs
        )
        if self.training:
            self._follow_spans()
        return result

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._updates_norms)

    def set_extra_state(self, state: Tensor) -> None:
        self._updates_norms = bool(state)

    def __repr__(self) -> str:
        return f"TrainableModel({self.teacher.name} for {self.target})"

    def _follow_spans(self) -> None:
        """Once a step, and alike on every rank."""
        observers = [q for q in self.quantizers.children() if isinstance(q, TrainableActivation) and q.seen is not None]
        if not observers:
            return
        spans = torch.stack([observer.seen for observer in observers])  # type: ignore[misc]
        if self._averages_ranks and has_peers():
            dist.all_reduce(spans, dist.ReduceOp.MAX)
        for observer, span in zip(observers, spans.unbind(), strict=True):
            observer.follow(span)
            observer.seen = None

    def _link(self) -> None:
        """Every variant computes with this module's own tensors."""
        for graph, name, path in self._links:
            storage.put(graph.module, name, storage.get(self, path))
        for graph in self._variants.values():
            graph._compiled()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for graph in (self.teacher, *self._variants.values()):
            graph._apply(fn)
        super()._apply(fn, recurse)
        self._link()
        return self


def _default_centres(model: TrainableModel, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A checkpoint that has smoothing factors but no centres was trained about zero."""
    for path, twin in model.named_modules():
        if hasattr(twin, "centre") and (factors := state.get(f"{prefix}{path}.smoothing")) is not None:
            state.setdefault(f"{prefix}{path}.centre", torch.zeros_like(factors))


def _relink(model: TrainableModel, _: object) -> None:
    model._link()
