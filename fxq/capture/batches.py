"""From the batches that users have to the arguments that a model takes."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxq.capture.pixels import Pixels
from fxq.capture.tensors import check_dense, check_has_values, is_empty, tensors_in
from fxq.errors import FxqError
from fxq.ir.signature import Parameters
from fxq.ir.trees import CONSTANT_TYPES

Select = Callable[[Any], Any]

LABEL_KEYS = ("label", "labels")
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
    """The arguments of a call that really happened, by name. Nothing has to be guessed about them."""


@dataclass
class Binder:
    """Turns batches into arguments by name, and notes what it had to guess."""

    parameters: Parameters
    select: Select | None = None
    float_dtype: torch.dtype = torch.float32  # for NumPy's floats, which are float64 more by default than by choice
    takes_list: bool = False  # the first parameter is a list of tensors, as in torchvision's detectors
    notes: dict[str, None] = field(default_factory=dict)
    takes_sparse: bool = False  # the arguments go to the user's own code, not to a graph
    pixels: Pixels | None = None

    @staticmethod
    def for_model(model: nn.Module, select: Select | None) -> "Binder":
        first = next(iter(inspect.signature(model.forward).parameters.values()), None)
        takes_list = first is not None and re.match(r"(typing\.)?[Ll]ist\[", str(first.annotation)) is not None
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        return Binder(parameters_of(model.forward), select, dtype, takes_list)

    def __call__(self, batch: Any) -> dict[str, Any]:
        arguments = self._bind(batch)
        for name, tensor in tensors_in(arguments):
            check_has_values(name, tensor)
            if not self.takes_sparse:
                check_dense(name, tensor)
        if is_empty(arguments):
            name, tensor = next(tensors_in(arguments))
            raise FxqError(f"A batch is empty: {name!r} has the shape {list(tensor.shape)}. Leave such batches out.")
        return self.pixels.as_frames(arguments) if self.pixels else arguments

    def _bind(self, batch: Any) -> dict[str, Any]:
        if isinstance(batch, Call):
            return self._unlabelled(batch)
        batch = self._as_tensors(self.select(batch) if self.select else batch)
        if not isinstance(batch, Tensor | tuple | list | dict):
            raise FxqError(f"A batch is a {type(batch).__name__}, not a tensor, tuple, list or mapping. {_WAY_OUT}")
        try:
            return self.parameters.bind(*self._split(batch))
        except FxqError as error:
            raise FxqError(f"A batch does not fit the model: {error} {_WAY_OUT}") from None

    def _split(self, batch: Any) -> tuple[list[Any], dict[str, Any]]:
        if isinstance(batch, Tensor) or (self.takes_list and batch and _is_images(batch)):
            return [batch], {}
        if not isinstance(batch, dict) and batch and self._is_keywords(batch[0]) and not self.select:
            batch = batch[0]  # a tokenizer's output, and labels
        if isinstance(batch, dict):
            return [], batch if self.select else self._unlabelled(batch)
        return (list(batch) if self.select else self._without_labels(list(batch))), {}

    def _unlabelled(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        required = {*self.parameters.positional, *self.parameters.keyword_only} - self.parameters.defaults.keys()
        return {key: value for key, value in arguments.items() if key not in LABEL_KEYS or key in required}

    def _is_keywords(self, item: Any) -> bool:
        return isinstance(item, dict) and not item.keys().isdisjoint(self.parameters.positional)

    def _without_labels(self, items: list[Any]) -> list[Any]:
        names = self.parameters.positional
        required = max(1, sum(name not in self.parameters.defaults for name in names))
        if not self.parameters.more_positional:
            items = items[: len(names)]
        while len(items) > required and _is_class_labels(items[-1], items[0]):
            items.pop()
        for name in names[required : len(items)]:
            self.notes[f"An item of each batch fills the optional parameter {name!r}; if wrong, pass inputs=."] = None
        return items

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


def _is_class_labels(item: Any, first: Any) -> bool:
    is_integer = isinstance(item, Tensor) and not item.is_floating_point() and item.dtype != torch.bool
    return is_integer and item.dim() == 1 and (not isinstance(first, Tensor) or item.shape == first.shape[:1])
