"""How a graph is called: the model's own parameters, mapped to a flat list of tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fxq._support import internals
from fxq.errors import FxqError, suggest
from fxq.ir import conditions
from fxq.ir.trees import CONSTANT_TYPES, Tree


class ShapeMismatchError(FxqError):
    """An input has another size on an axis that the graph holds fixed."""

    differing: Mapping[str, list[int]]  # for each input, the axes on which it differs from the example


@dataclass(frozen=True)
class Parameters:
    """The parameters of a model's `forward`."""

    positional: tuple[str, ...]
    keyword_only: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    more_positional: str | None = None  # the name of `*args`
    more_keywords: bool = False
    unread: tuple[str, ...] = ()  # those that only training reads. Whatever is given, they are None
    image_by_image: bool = False  # the first is a list of images, each of which has its own item in the result

    @property
    def declared(self) -> set[str]:
        return {*self.positional, *self.keyword_only}

    @property
    def required(self) -> set[str]:
        return self.declared - self.defaults.keys()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name, in the order of the parameters."""
        names = [*self.positional, *(f"{self.more_positional}_{i}" for i in range(len(args) - len(self.positional)))]
        declared = (*names, *self.keyword_only)
        given = dict(zip(names, args, strict=False))
        if len(args) > len(self.positional) and not self.more_positional:
            raise FxqError(f"forward{self} cannot take {len(args)} positional arguments.")
        if unknown := [key for key in kwargs if key in given or not (key in declared or self.more_keywords)]:
            raise FxqError(f"forward{self} cannot take {', '.join(map(repr, unknown))}.")
        given |= {**kwargs, **dict.fromkeys(self.unread)}
        if missing := [name for name in declared if name not in given and name not in self.defaults]:
            raise FxqError(f"forward{self} needs {', '.join(map(repr, missing))}.")
        return {name: given[name] for name in (*declared, *given) if name in given}

    def unbind(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of `bind`."""
        args, kwargs = [], dict(arguments)
        for name in (*self.positional, *(f"{self.more_positional}_{i}" for i in range(len(arguments)))):
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        return args, kwargs

    def calls(self, arguments: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """The arguments for each run of the graph, which takes one image of a list at a time."""
        if not self.image_by_image:
            return [arguments]
        name = self.positional[0]
        if not isinstance(images := arguments[name], list | tuple) and getattr(images, "ndim", 0) != 4:
            raise FxqError(f"{name!r} must be a list of images. Put a single one in a list too.")
        return [{**arguments, name: [image]} for image in images]

    def as_python(self) -> inspect.Signature:
        kind = inspect.Parameter
        kinds = [
            *((name, kind.POSITIONAL_OR_KEYWORD) for name in self.positional),
            *([(self.more_positional, kind.VAR_POSITIONAL)] if self.more_positional else []),
            *((name, kind.KEYWORD_ONLY) for name in self.keyword_only),
            *([("kwargs", kind.VAR_KEYWORD)] if self.more_keywords else []),
        ]
        return inspect.Signature([kind(name, how, default=self.defaults.get(name, kind.empty)) for name, how in kinds])

    def __str__(self) -> str:
        return str(self.as_python())


@dataclass(frozen=True)
class Input:
    """One tensor among the arguments. `axes` names those of its axes that are dynamic."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: Mapping[int, str]

    def differing_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape[: len(self.shape)]) if size != self.shape[axis]]

    def __str__(self) -> str:
        return f"{self.name}[{', '.join(self.axes.get(axis, str(size)) for axis, size in enumerate(self.shape))}]"


@dataclass(frozen=True)
class Signature:
    parameters: Parameters
    arguments: Tree  # a dict by parameter name
    inputs: tuple[Input, ...]
    conditions: tuple[str, ...]
    result: Tree
    output_names: tuple[str, ...]

    def call(self, run: Callable[[list[Tensor]], Iterable[Any]], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What the model returns for these arguments. `run` leads from the graph's inputs to its outputs."""
        calls = self.parameters.calls(self.parameters.bind(args, kwargs))
        results = [self.result.build(iter(run(self.flatten(arguments)))) for arguments in calls]
        return [item for [item] in results] if self.parameters.image_by_image else results[0]

    @property
    def dynamic_sizes(self) -> dict[str, int]:
        """The example's size on each dynamic axis, by name."""
        return {name: described.shape[axis] for described in self.inputs for axis, name in described.axes.items()}

    def flatten(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        """The graph's inputs for one call, checked against what was captured."""
        captured = dict(zip(self.arguments.keys, self.arguments.children, strict=True))
        for name, value in arguments.items():
            is_default = isinstance(value, CONSTANT_TYPES) and value == self.parameters.defaults.get(name)
            if name not in captured and not is_default:
                raise FxqError(f"The model was captured without {name!r}. Leave it out, or put it in every batch.")
        tensors = []
        for name, tree in captured.items():
            if name in arguments:
                tensors += tree.flatten(arguments[name], name)
            elif tree.kind != "constant":
                raise FxqError(f"The model was captured with {name!r}. Pass it, or leave it out of every batch.")
        if not internals.is_traced(tensors):
            self.check(tensors)
        elif branches := [text for text in self.conditions if not conditions.is_assumed(text)]:
            # A tracer would fix each size that `check` compares with a number.
            pairs = zip(self.inputs, tensors, strict=True)
            _check_conditions(branches, {name: t.shape[axis] for each, t in pairs for axis, name in each.axes.items()})
        # A model may take some inputs on the CPU, such as lengths. Its graph computes on one device.
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        return [tensor if device in (None, tensor.device) else tensor.to(device) for tensor in tensors]

    def with_inputs(self, inputs: Sequence[Input]) -> Signature:
        """Where these fix an axis, its size takes its place in the conditions."""
        pairs = zip(self.inputs, inputs, strict=True)
        fixed = {name: new.shape[axis] for old, new in pairs for axis, name in old.axes.items() if axis not in new.axes}
        kept = (conditions.substituted(text, fixed) for text in self.conditions)
        return replace(self, inputs=tuple(inputs), conditions=tuple(kept))

    def with_sizes(self, sizes: Mapping[str, int]) -> Signature:
        """With these dynamic axes fixed."""
        self.check_sizes(sizes)
        inputs = [
            replace(
                described,
                shape=tuple(sizes.get(described.axes.get(axis, ""), n) for axis, n in enumerate(described.shape)),
                axes={axis: name for axis, name in described.axes.items() if name not in sizes},
            )
            for described in self.inputs
        ]
        self.check([torch.empty(described.shape, dtype=described.dtype, device="meta") for described in inputs])
        return self.with_inputs(inputs)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Of dynamic axes, as the user gives them."""
        if not isinstance(sizes, Mapping):
            raise FxqError(f"Sizes go by the names of dynamic axes, such as {{'batch': 1}}, not {sizes!r}.")
        for name, size in sizes.items():
            if name not in self.dynamic_sizes:
                raise FxqError(f"The model has no dynamic axis {name!r}. {suggest(name, self.dynamic_sizes)}")
            if type(size) is not int or size < 1:
                raise FxqError(f"The size of {name!r} must be a positive integer, not {size!r}.")

    def check(self, tensors: Sequence[Tensor]) -> None:
        sizes: dict[str, int] = {}
        for expected, tensor in zip(self.inputs, tensors, strict=True):
            if not isinstance(tensor, Tensor):
                raise FxqError(f"{expected.name!r} must be a tensor, not {type(tensor).__name__}.")
            if tensor.dtype != expected.dtype:
                raise FxqError(f"{expected.name!r} is {tensor.dtype}. Convert it to {expected.dtype}, as captured.")
            if tensor.dim() != len(expected.shape):
                raise FxqError(
                    f"The graph takes {expected}, with {len(expected.shape)} axes, not {list(tensor.shape)}."
                )
            for axis, size in enumerate(tensor.shape):
                name = expected.axes.get(axis)
                if size != (expected.shape[axis] if name is None else sizes.setdefault(name, size)):
                    error = ShapeMismatchError(
                        f"The graph takes {', '.join(map(str, self.inputs))}, but {expected.name!r} is "
                        f"{list(tensor.shape)}. Resize it or, if the model allows, free the axis with "
                        f"dynamic_shapes={{{expected.name!r}: {sorted({*expected.axes, axis})}}}."
                    )
                    error.differing = {i.name: i.differing_axes(t) for i, t in zip(self.inputs, tensors, strict=True)}
                    raise error
        _check_conditions(self.conditions, sizes)


def _check_conditions(needed: Sequence[str], sizes: Mapping[str, int]) -> None:
    for condition in needed:
        if not conditions.holds(condition, sizes):
            raise FxqError(
                f"The model was captured on a path that needs {condition.removeprefix('assumed')}, but the inputs "
                f"have {sizes}. Pad or resize them, or quantize once for each kind of size."
            )
