"""Running the user's own code to learn something about it, without changing their model."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support import internals
from fxq._support.internals import tree_map_only
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively, silenced
from fxq.capture.shallow import clones_of, copy_in_mode, tensors_held_by
from fxq.errors import FxqError
from fxq.ir.signature import Signature

_MOST_PLACEMENTS = 64
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 2e-2
_CPU = torch.device("cpu")


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def devices_of(model: nn.Module) -> list[torch.device]:
    """Those that its inputs may have to be on. Some stay on the CPU, such as the lengths of packed sequences."""
    return list(dict.fromkeys([*(t.device for t in itertools.chain(model.parameters(), model.buffers())), _CPU]))


def keeping_random_state(model: nn.Module) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device for device in devices_of(model) if device.type == "cuda"])


class Trial:
    """Is called like the model, without gradients, with tensors on any device.

    Attributes:
        model: the copy that runs. It has its own tensors, and keeps whatever state the calls leave.
        devices: where the latest call's tensors had to be.
        arguments: the copies that the latest call gave the model, as positional and keyword arguments.
    """

    def __init__(self, model: nn.Module, *, training: bool = False) -> None:
        with torch.inference_mode(False):
            self.model = copy_in_mode(model, clones_of(tensors_held_by(model)), training=training)
        self.devices: list[torch.device] = []
        self._original, self._choices = model, devices_of(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        failures = []
        for devices in itertools.islice(self._placements(len(tensors_within((args, kwargs)))), _MOST_PLACEMENTS):
            self.devices = devices
            try:
                return self._run(args, kwargs)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not re.search("(?i)device|cpu|cuda", str(error)):
                    raise
                failures.append(error)
        raise failures[0]

    def _placements(self, count: int) -> Iterator[list[torch.device]]:
        """What worked last time first, and then those that differ from it in the fewest tensors."""
        usual = self.devices if len(self.devices) == count else self._choices[:1] * count
        for differing in range(count + 1 if len(self._choices) > 1 else 1):
            for places in itertools.combinations(reversed(range(count)), differing):
                others = ([device for device in self._choices if device != usual[place]] for place in places)
                for devices in itertools.product(*others):
                    yield list((dict(enumerate(usual)) | dict(zip(places, devices, strict=True))).values())

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        devices = iter(self.devices)
        with exclusively(), silenced(), torch.inference_mode(False), torch.no_grad(), without_autocast():
            self.arguments = _map_tensors(lambda tensor: tensor.to(next(devices), copy=True), (args, kwargs))
            with internals.redirecting_calls(self._original, self.model):
                return self.model(*self.arguments[0], **self.arguments[1])


def results_of(model: nn.Module, signature: Signature, inputs: Sequence[Tensor]) -> list[Any] | None:
    """The leaves of what the model returns for a graph's inputs, or None if it fails."""
    args, kwargs = signature.parameters.unbind(signature.arguments.build(iter(inputs)))
    try:
        with keeping_random_state(model):
            result = Trial(model)(*args, **kwargs)
    except Exception:  # the user's code may raise anything
        return None
    with suppress(FxqError):
        return [leaf for leaf in signature.result.flatten(result, "") if leaf is not None]
    return []  # it is nested otherwise


def are_same_results(model: nn.Module, expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    """As far as the model's float type can tell."""
    is_short = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    tolerance = _TOLERANCE_IN_16_BITS if is_short else _TOLERANCE
    pairs = ((torch.as_tensor(leaf).cpu() for leaf in pair) for pair in zip(expected, actual, strict=True))
    return len(expected) == len(actual) and all(_are_close(one, other, tolerance) for one, other in pairs)


def _are_close(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    if not (expected.numel() or actual.numel()):  # code that returns early seldom minds the shape of an empty result
        return True
    if expected.shape != actual.shape or not expected.is_floating_point():
        return expected.equal(actual)
    typical = float(expected.float().nan_to_num(0, 0, 0).abs().median())
    return expected.float().allclose(actual.float(), tolerance, tolerance * typical, equal_nan=True)


def tensors_within(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_tensors(note, value)
    return found


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Also inside dataclasses, which PyTorch takes apart only if they are registered."""

    def mapped(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf) if field.init}
            return dataclasses.replace(leaf, **_map_tensors(function, fields))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map_only(object, mapped, value)
