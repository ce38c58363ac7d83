"""Quantizing the parts of a model that cannot be captured whole."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from fxq.api.quantized import PartlyQuantizedModel, QuantizedModel
from fxq.api.recipe import Recipe
from fxq.capture.batches import Binder
from fxq.capture.parts import check_parts, record_calls, shapes_of_part
from fxq.capture.tracing import Model, binder_for, device_of, module_types
from fxq.errors import FxqError, suggest
from fxq.modules.replacing import with_replaced
from fxq.planning.overrides import lies_within, matching_modules, overrides_by_part

Pipeline = Callable[[Model, Iterator[Any], Binder, Recipe], QuantizedModel]


def run_on_parts(
    pipeline: Pipeline, model: Any, batches: Iterator[Any], bind: Binder, recipe: Recipe
) -> PartlyQuantizedModel:
    paths = resolve_parts(model, recipe.submodules)
    overrides = overrides_by_part(module_types(model), recipe.overrides or {}, paths)
    if stray := [name for name in recipe.outputs or () if name.rpartition(".")[0] not in paths]:
        raise FxqError(f"With submodules, outputs go by their part, such as '{paths[0]}.output', not {stray[0]!r}.")
    calls, ends = record_calls(model, paths, batches, bind)
    silent = [path for path in paths if not calls[path]]
    if named := silent if silent == paths else [path for path in silent if path in (recipe.submodules or ())]:
        raise FxqError(f"The submodule {named[0]!r} was never called. Pass batches that reach it, or leave it out.")
    parts = {}
    for path in (path for path in paths if calls[path]):
        part = model.get_submodule(path)
        for_part = dataclasses.replace(
            recipe,
            overrides=overrides[path],
            dynamic_shapes=shapes_of_part(recipe.dynamic_shapes, path, paths),
            outputs=[name.rpartition(".")[2] for name in recipe.outputs or () if name.rpartition(".")[0] == path]
            or None,
            ends=ends[path],
        )
        try:
            # The model goes on calling the part like this, so no argument is a label.
            parts[path] = pipeline(part, iter(calls[path]), binder_for(part, lambda call: call), for_part).to(
                device_of(part)
            )
        except FxqError as error:
            raise FxqError(f"In the submodule {path!r}: {error}") from error
    partly = PartlyQuantizedModel(with_replaced(model, {model.get_submodule(path): parts[path] for path in parts}))
    partly._never_called = silent
    return partly


def resolve_parts(model: object, keys: Sequence[str | type] | None) -> list[str]:
    """A wildcard or a type stands for the outermost modules that it matches, that have a weight and can be called."""
    if (
        not isinstance(model, nn.Module)
        or isinstance(keys, str | type)
        or not keys
        or not all(isinstance(key, str | type) for key in keys)
    ):
        raise FxqError("submodules is a list of paths or types within an nn.Module, such as ['backbone', nn.Linear].")
    types, exact, matched = module_types(model), list[str](), set[str]()
    for key in keys:
        if isinstance(key, str) and key and key in types:
            exact.append(key)
        elif isinstance(key, str) and set("*?[").isdisjoint(key):
            raise FxqError(f"The model has no submodule {key!r}. {suggest(key, filter(None, types))}")
        else:
            # As an override, "blocks.*" covers "blocks" too. As parts, it means what lies inside.
            itself = key.removesuffix(".*") if isinstance(key, str) else ""
            matched |= matching_modules(types, key, "submodule") - {"", itself}
    check_parts(exact)
    usable = {path for path in matched if _is_usable(model.get_submodule(path))}
    outer = {*exact, *usable}
    paths = [
        path
        for path in dict.fromkeys([*exact, *types])
        if path in outer and not lies_within(path.rpartition(".")[0], outer)
    ]
    if not paths:
        raise FxqError("No module that submodules matches has a weight. Name those that hold layers.")
    return paths


def _is_usable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and any(weight.dim() > 1 for weight in module.parameters())
