"""Recording the calls of submodules, for models that cannot be captured whole."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import nn

from fxq.capture.axes import DynamicShapes
from fxq.capture.batches import Binder, Call
from fxq.capture.ends import Ends, finding_ends
from fxq.capture.recording import record
from fxq.capture.trial import Trial
from fxq.errors import FxqError, first_line


def check_parts(paths: Sequence[str]) -> None:
    for index, path in enumerate(paths):
        if outer := [other for other in (*paths[:index], *paths[index + 1 :]) if f"{path}.".startswith(f"{other}.")]:
            raise FxqError(f"The submodule {path!r} lies within {outer[0]!r}. Name only one of them.")


def record_calls(
    model: nn.Module, paths: Sequence[str], batches: Iterable[Any], bind: Binder
) -> tuple[dict[str, list[Call]], dict[str, Ends]]:
    """Run the model. For each part, return a bounded, seeded sample of its arguments, and the ends that it holds."""
    ends: dict[str, Ends] = {}
    trial, bind = Trial(model), dataclasses.replace(bind, takes_sparse=True)
    for path in paths:
        _call_instead_of_forward(trial.model.get_submodule(path))
    with ExitStack() as stack:
        calls = {path: stack.enter_context(record(trial.model.get_submodule(path))) for path in paths}
        for index, batch in enumerate(batches):
            args, kwargs = bind.parameters.unbind(bind(batch))
            try:
                with nullcontext(ends) if index else finding_ends(trial.model, paths) as ends:
                    trial(*args, **kwargs)
            except Exception as error:
                raise FxqError(
                    f"The model fails on batch {index}: {first_line(error)}. Check it, or pass inputs=."
                ) from error
    return calls, ends


def _call_instead_of_forward(part: nn.Module) -> None:
    """Some models call `part.forward(...)`, which no hook would see."""
    forward, entered = part.forward, list[bool]()

    @functools.wraps(forward)
    def through_hooks(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if entered and entered.pop() else part(*args, **kwargs)

    part.register_forward_pre_hook(lambda *_: entered.append(True))
    vars(part)["forward"] = through_hooks


def shapes_of_part(dynamic_shapes: DynamicShapes, path: str, paths: Sequence[str]) -> DynamicShapes:
    if dynamic_shapes is None:
        return None
    if not isinstance(dynamic_shapes, Mapping) or any(name.rpartition(".")[0] not in paths for name in dynamic_shapes):
        raise FxqError(
            f"With submodules, dynamic_shapes names inputs by their part, such as {{'{path}.x': [0, 2, 3]}}."
        )
    return {name.rpartition(".")[2]: axes for name, axes in dynamic_shapes.items() if name.rpartition(".")[0] == path}
