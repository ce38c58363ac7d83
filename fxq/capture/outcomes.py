"""What a model makes of some arguments: whether it runs, what it gives, and which of them it reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxq.capture.calls import tensors_of
from fxq.capture.trial import Trial, keeping_random_state, tensors_within
from fxq.ir.graph import Graph
from fxq.ir.signature import Parameters


@dataclass(frozen=True)
class Outcome:
    tensors: list[Tensor]  # of the result
    read: set[str]  # the names of arguments


def outcome_of(
    model: nn.Module, parameters: Parameters, arguments: Mapping[str, Any], *, training: bool = False
) -> Outcome | None:
    """None if the model fails."""
    args, kwargs = parameters.unbind(arguments)
    trial = Trial(model, training=training)
    try:
        with keeping_random_state(model), _Reading() as reading:
            tensors = tensors_within(trial(*args, **kwargs))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the user's code may raise anything
        return None
    reading.note(tensors)
    given = parameters.bind(*trial.arguments)
    return Outcome(tensors, {name for name, value in given.items() if reading.has_seen(value)})


def read_only_in_training(model: object, parameters: Parameters, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Such as a detector's targets."""
    names = {name for name, value in arguments.items() if tensors_of(value)}
    if not isinstance(model, nn.Module) or isinstance(model, Graph) or len(names) < 2:
        return ()
    if not (deployed := outcome_of(model, parameters, arguments)) or deployed.read == names:
        return ()
    trained = outcome_of(model, parameters, arguments, training=True)
    return tuple(name for name in arguments if name in (trained.read if trained else names) - deployed.read)


class _Reading(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._seen = WeakIdKeyDictionary()

    def note(self, values: Any) -> None:
        for tensor in tensors_of(values):
            self._seen[tensor] = True

    def has_seen(self, value: Any) -> bool:
        return any(tensor in self._seen for tensor in tensors_within(value))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        return function(*args, **kwargs or {})
