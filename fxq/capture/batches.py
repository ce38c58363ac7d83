"""From the batches that users have to the arguments that a model takes."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxq._support.internals import tree_map_only
from fxq.capture.adapters import base_model, declared_forward
from fxq.capture.images import is_image_list, works_image_by_image
from fxq.capture.labels import LABEL_KEYS, UNREAD, decoder_inputs, find_labels, is_mask_name
from fxq.capture.outcomes import outcome_of
from fxq.capture.pixels import Pixels
from fxq.capture.skeleton import is_transformers_model
from fxq.capture.tensors import as_plain, check_dense, check_has_values, is_empty, tensors_in
from fxq.capture.trial import tensors_within
from fxq.errors import FxqError
from fxq.ir.signature import Parameters
from fxq.ir.trees import CONSTANT_TYPES

Select = Callable[[Any], Any]

_WAY_OUT = "Pass inputs=, a function from a batch to the model's arguments."


def each_batch(batches: Iterable[Any]) -> Iterator[Any]:
    """Iterate once. A lone tensor, array or mapping is one batch."""
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        return iter([batches])
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise FxqError(f"The batches are a {type(batches).__name__}. Pass a list, a DataLoader or a generator.")
    return iter(batches)


def no_batches() -> FxqError:
    return FxqError("There are no batches. Pass some typical inputs, about 100 samples; a generator is read only once.")


def parameters_of(forward: Callable[..., Any]) -> Parameters:
    declared = inspect.signature(forward).parameters.values()

    def named(*kinds: object) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in declared if parameter.kind in kinds)

    kind = inspect.Parameter
    return Parameters(
        positional=named(kind.POSITIONAL_ONLY, kind.POSITIONAL_OR_KEYWORD),
        keyword_only=named(kind.KEYWORD_ONLY),
        defaults={
            p.name: p.default if isinstance(p.default, CONSTANT_TYPES) else None
            for p in declared
            if p.default is not kind.empty
        },
        more_positional=next(iter(named(kind.VAR_POSITIONAL)), None),
        more_keywords=bool(named(kind.VAR_KEYWORD)),
    )


class Call(dict[str, Any]):
    """The arguments of a call that really happened, by name."""


@dataclass
class Binder:
    """Turns batches into arguments by name, and notes what it had to guess."""

    parameters: Parameters
    select: Select | None = None
    float_dtype: torch.dtype = torch.float32  # for NumPy's floats, which are float64 more by default than by choice
    takes: str | None = None  # "list" or "dict", if the first parameter is declared as one
    notes: dict[str, None] = field(default_factory=dict)
    takes_sparse: bool = False  # the arguments go to the user's own code, not to a graph
    pixels: Pixels | None = None
    model: nn.Module | None = None  # shows by trial which entries are labels
    captured: Collection[str] = ()  # without a model, the arguments that the graph takes
    _has_seen_a_batch: bool = False
    _labels: dict[tuple[str, ...], Collection[str]] = field(default_factory=dict)  # for each kind of batch

    @staticmethod
    def for_model(model: nn.Module, select: Select | None) -> "Binder":
        forward = declared_forward(model)
        first = next(iter(inspect.signature(forward).parameters.values()), None)
        container = first and re.match(r"(?:typing\.)?(list|dict)\[", str(first.annotation).lower())
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        return Binder(parameters_of(forward), select, dtype, container[1] if container else None, model=model)

    def __call__(self, batch: Any) -> dict[str, Any]:
        batch = self.select(batch) if self.select else batch
        if not self._has_seen_a_batch:
            self._has_seen_a_batch = True
            self._look_for_images(batch)
        arguments, are_named = self._bind(batch)
        self._check(arguments)
        if not self.select and (decoded := decoder_inputs(self.model, arguments)) is not None:
            arguments = self.parameters.bind((), arguments | {"decoder_input_ids": decoded})
        if not self.takes_sparse and any(type(tensor) is not Tensor for _, tensor in tensors_in(arguments)):
            arguments = tree_map_only(Tensor, as_plain, arguments)
        arguments = self.pixels.as_frames(arguments) if self.pixels else arguments
        if (kind := tuple(arguments)) not in self._labels:
            self._labels[kind] = () if self.select else self._labels_among(arguments, are_named=are_named)
        kept = {name: value for name, value in arguments.items() if name not in self._labels[kind]}
        if self.parameters.image_by_image and len({name for name, _ in tensors_in(kept)}) > 1:
            self.parameters = replace(self.parameters, image_by_image=False)  # the others may go with single images
        return kept | dict.fromkeys(self.parameters.unread)

    def calls(self, batches: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
        """The arguments for each run of the graph."""
        for arguments in map(self, batches):
            yield from self.parameters.calls(arguments)

    def _look_for_images(self, batch: Any) -> None:
        """The model's first argument may be the batch itself, or its first entry."""
        if self.model is None or self.pixels or not self.parameters.positional:
            return
        name, batch = self.parameters.positional[0], self._as_tensors(batch)
        entries = batch if isinstance(batch, list | tuple) else [batch.get(name) if isinstance(batch, dict) else batch]
        first = next(iter(entries), None)
        is_stacked = (self.takes == "list" or name == "images") and isinstance(first, Tensor) and first.dim() == 4
        images: Any = batch if is_image_list(batch) else first if is_stacked or is_image_list(first) else ()
        if len(images) and not images[0].is_meta and works_image_by_image(self.model, as_plain(images[0])):
            # In eval mode, a detector resizes and checks its targets, and then drops them.
            unread = (*self.parameters.unread, *self.parameters.defaults.keys() & {"targets"})
            self.parameters = replace(self.parameters, image_by_image=True, unread=unread)

    def _bind(self, batch: Any) -> tuple[dict[str, Any], bool]:
        """And whether the batch itself names its entries."""
        if isinstance(batch, Call):
            return dict(batch), True
        args, kwargs = self._split(self._as_tensors(batch))
        try:
            return self.parameters.bind(*((args, kwargs) if self.select else self._fitting(args, kwargs))), not args
        except FxqError as error:
            raise FxqError(f"A batch does not fit the model: {error} {_WAY_OUT}") from None

    def _check(self, arguments: Mapping[str, Any]) -> None:
        for name, tensor in tensors_in(arguments):
            check_has_values(name, tensor)
            if not self.takes_sparse:
                check_dense(name, tensor)
        if is_empty(arguments):
            name, tensor = next(tensors_in(arguments))
            raise FxqError(f"A batch is empty: {name!r} has the shape {list(tensor.shape)}. Leave such batches out.")

    def _split(self, batch: Any) -> tuple[list[Any], dict[str, Any]]:
        if not isinstance(batch, Tensor | tuple | list | dict):
            raise FxqError(f"A batch is a {type(batch).__name__}, not a tensor, tuple, list or mapping. {_WAY_OUT}")
        is_list = is_image_list(batch) if self.parameters.image_by_image else self.takes == "list" and _is_images(batch)
        is_dict = self.takes == "dict" and isinstance(batch, dict) and not self._is_keywords(batch)
        if isinstance(batch, Tensor) or (batch and (is_list or is_dict)):
            return [batch], {}
        if not isinstance(batch, dict) and batch and self._is_keywords(batch[0]) and not self.select:
            batch = batch[0]  # a tokenizer's output, and labels
        return ([], batch) if isinstance(batch, dict) else (list(batch), {})

    def _is_keywords(self, item: Any) -> bool:
        return isinstance(item, dict) and not item.keys().isdisjoint(self.parameters.positional)

    def _fitting(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Without the entries that `forward` has no place for."""
        parameters, declared = self.parameters, self.parameters.declared
        # While a tensor's parameter is still free, an unknown key may be meant for it, and is refused.
        is_full = all(name in kwargs or parameters.defaults.get(name) is not None for name in declared)
        unknown = set() if parameters.more_keywords else kwargs.keys() - declared
        spare = {key for key in unknown if is_full or key in LABEL_KEYS}
        taken = args if parameters.more_positional else args[: len(parameters.positional)]
        return taken, {key: value for key, value in kwargs.items() if key not in spare}

    def _labels_among(self, arguments: Mapping[str, Any], *, are_named: bool) -> Collection[str]:
        parameters, required = self.parameters, self.parameters.required
        data = [name for name, value in arguments.items() if not isinstance(value, CONSTANT_TYPES)]
        suspects = [name for name in data[1:] if not (are_named and is_mask_name(name))]
        optional = [name for name in arguments if name not in required and name in (*suspects, *LABEL_KEYS)]
        if self.model is None:
            return {*optional} - {*self.captured}

        def needs_no_trial(name: str) -> bool:
            if name in LABEL_KEYS:  # transformers always computes a loss from them
                return is_transformers_model(base_model(self.model)) or not tensors_within(arguments[name])
            return not are_named and isinstance(parameters.defaults.get(name), bool)

        known = {*filter(needs_no_trial, optional)}
        rest = {name: value for name, value in arguments.items() if name not in known}
        optional = [name for name in optional if name not in known]
        return {*known, *(self._tried(self.model, rest, optional, are_named=are_named) if optional else ())}

    def _tried(
        self, model: nn.Module, arguments: Mapping[str, Any], optional: list[str], *, are_named: bool
    ) -> Collection[str]:
        model, parameters = self.pixels.before(model, self.float_dtype) if self.pixels else model, self.parameters
        labels = find_labels(functools.partial(outcome_of, model, parameters), arguments, optional, are_named=are_named)
        for name in (name for name in optional if name not in LABEL_KEYS and (name in labels or not are_named)):
            kept = f"An item of each batch fills the optional parameter {name!r}; if wrong, pass inputs=."
            dropped = f"The entry of each batch for {name!r} is taken for a label: {labels.get(name)}."
            self.notes[dropped if name in labels else kept] = None
        ignored = [name for name, reason in labels.items() if reason == UNREAD and name in parameters.defaults]
        self.parameters = replace(parameters, unread=(*parameters.unread, *ignored))
        return labels

    def _as_tensors(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
            return tensor.to(self.float_dtype) if tensor.is_floating_point() else tensor
        if isinstance(value, Mapping):
            return {key: self._as_tensors(item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(self._as_tensors, value))
        return value


def _is_images(batch: Any) -> bool:
    return isinstance(batch, list) and all(isinstance(item, Tensor) and item.dim() == batch[0].dim() for item in batch)
