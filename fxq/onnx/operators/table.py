"""The table of corrections.

A correction takes all of an operator's arguments by position, and is traced in its place. It returns None for calls
that the exporter gets right, so that those keep the form that runtimes know.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxq._support.internals import OpOverload
from fxq.ir import schema

Correction = Callable[..., Any]

CORRECTIONS: dict[Any, list[Correction]] = {}


def corrects(*targets: Any, passes_operator: bool = False) -> Callable[[Correction], Correction]:
    """Register a correction. A string names ATen's overloads, such as `"sort sort.stable"`.

    With `passes_operator`, the correction takes the operator before its arguments.
    """

    def register(correction: Correction) -> Correction:
        for given in targets:
            for target in map(_overload, given.split()) if isinstance(given, str) else [given]:
                bound = functools.partial(correction, target) if passes_operator else correction
                CORRECTIONS.setdefault(target, []).append(bound)
        return correction

    return register


def corrected(target: Any, otherwise: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`target` as a function that applies its corrections. A call that needs none goes to `otherwise`, if given."""

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = schema.by_name(target, args, kwargs).values() if isinstance(target, OpOverload) else args
        for correction in CORRECTIONS.get(target, ()):
            if (result := correction(*arguments)) is not None:
                return result
        return (otherwise or target)(*args, **kwargs)

    return call


def again(target: OpOverload, *arguments: Any) -> Any:
    """Call `target`, with its corrections, on all of its arguments by position."""
    names = (parameter.name for parameter in schema.parameters(target))
    args, kwargs = schema.as_call(target, dict(zip(names, arguments, strict=True)))
    return corrected(target)(*args, **kwargs)


def _overload(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")
