"""Finding the arguments that a model reads only while it trains, such as a detector's targets."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from fxq.capture.calls import tensors_of
from fxq.capture.tracing import Model
from fxq.capture.trial import Trial, keeping_random_state
from fxq.ir.graph import Graph
from fxq.ir.signature import Parameters


def read_only_in_training(model: Model, parameters: Parameters, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    if not isinstance(model, nn.Module) or isinstance(model, Graph):
        return ()
    names = {name for name, value in arguments.items() if tensors_of(value)}
    if len(names) < 2 or (deployed := _read(model, parameters, arguments, training=False)) in (None, names):
        return ()
    trained = _read(model, parameters, arguments, training=True)
    return tuple(name for name in arguments if name in (names if trained is None else trained) - (deployed or set()))


def _read(model: nn.Module, parameters: Parameters, arguments: Mapping[str, Any], *, training: bool) -> set[str] | None:
    """None if the model fails."""
    args, kwargs = parameters.unbind(arguments)
    with suppress(Exception), keeping_random_state(model):
        trial = Trial(model, training=training)
        with _Reading() as reading:
            result = trial(*args, **kwargs)
        copies = parameters.bind(*trial.arguments)
        seen = reading.seen | set(map(id, tensors_of(result)))
        return {name for name, value in copies.items() if not seen.isdisjoint(map(id, tensors_of(value)))}
    return None


class _Reading(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tensors_of((args, kwargs))))
        return function(*args, **kwargs or {})
