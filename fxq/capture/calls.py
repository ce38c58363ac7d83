"""Telling apart the torch calls that a module's code makes, so that a captured operation can be met again in it.

A call is known by its function, the line that makes it, and how often that line has made it in this run of the module.
"""

import functools
import inspect
import re
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from fxq._support import internals
from fxq._support.internals import tree_leaves
from fxq.capture.places import place_of_call
from fxq.ir.types import Type, type_of

LABEL = "fxq_call"
Key = tuple[str, str]  # the name of a function or the path of a module, and the place that calls it


def _without_dispatch(function: Any) -> Callable[..., Any]:
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


# A mode sees this function as one call, but it holds several layers.
_open_attention = _without_dispatch(F.multi_head_attention_forward)


class Watcher(TorchFunctionMode):
    """Sees the calls of one run of a module. Those that a watcher inside it passes on come from fxq's own lines."""

    def __init__(self) -> None:
        super().__init__()
        self.place: str | None = None  # of all calls, while they are made inside another

    def nested(self, place: str) -> "Watcher":
        raise NotImplementedError

    def run_attention(self, place: str, args: Any, kwargs: Any) -> Any:
        with self.nested(place):
            return _open_attention(*args, **kwargs)


def innermost(kind: type[Watcher]) -> Any:
    watchers = [mode for mode in internals.function_modes() if isinstance(mode, kind)]
    return watchers[-1] if watchers else None


def with_forward(module: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run(module, ...)` as a method that has the signature of the module's `forward`, and follows it into copies."""
    method: Any = functools.partial(_call, run, module)  # a bound method would unpickle as the class's own
    method.__signature__ = _signature_in(next(cls for cls in type(module).__mro__ if "forward" in vars(cls)))
    return method


def _call(run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return run(module, *args, **kwargs)


class _Signature(inspect.Signature):
    """Pickles by the class that declares it, since not every annotation or default does."""

    owner: type[nn.Module]

    def __reduce__(self) -> tuple[Any, ...]:
        return _signature_in, (self.owner,)


@functools.lru_cache(maxsize=1024)
def _signature_in(owner: type[nn.Module]) -> _Signature:
    signature = _Signature(list(inspect.signature(types.MethodType(owner.forward, owner)).parameters.values()))
    signature.owner = owner
    return signature


def tensors_of(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@dataclass(eq=False)
class Call:
    """`arguments` has the type of each distinct tensor that it took, with its places among all of them."""

    arguments: list[tuple[Type, list[int]]]
    results: list[Type] = field(default_factory=list)
    writes_in_place: bool = False


@dataclass(eq=False)
class Run:
    """What one run of a module called, in order for each key."""

    path: str
    calls: dict[Key, list["Call | Run"]] = field(default_factory=lambda: defaultdict(list))


class Recording:
    """The calls of a model while it is captured. Each operation's origin gets the index of its own in `calls`."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.runs: list[Run] = []  # of the latest trace

    @contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as restore:
            for path, module in model.named_modules():
                if type(module).forward is not nn.Module.forward:
                    restore.callback(_restore_forward, module, vars(module).get("forward"))
                    vars(module)["forward"] = self._recorded(path, module.forward)
            yield

    def _recorded(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_exporting():
                return forward(*args, **kwargs)
            run = Run(path)
            if caller := innermost(_Recorder):
                caller.run.calls[path, place_of_call(__file__)].append(run)
            else:
                self.runs = []
            self.runs.append(run)
            with _Recorder(self, run):
                return forward(*args, **kwargs)

        return recorded


def _restore_forward(module: nn.Module, previous: object) -> None:
    vars(module).pop("forward", None)
    vars(module).update({} if previous is None else {"forward": previous})


class _Recorder(Watcher):
    def __init__(self, recording: Recording, run: Run) -> None:
        super().__init__()
        self.recording, self.run = recording, run

    def nested(self, place: str) -> Watcher:
        inner = _Recorder(self.recording, self.run)
        inner.place = place
        return inner

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, place = kwargs or {}, place_of_call(__file__)
        if place.startswith(__file__) and not self.place:  # passed on by the recorder of a module inside
            return function(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            return self.run_attention(place, args, kwargs)
        given, places = tensors_of((args, kwargs)), defaultdict[int, list[int]](list)
        for index, tensor in enumerate(given):
            places[id(tensor)].append(index)
        call = Call([(type_of(given[indexes[0]]), indexes) for indexes in places.values()])
        self.run.calls[function.__name__, self.place or place].append(call)
        self.recording.calls.append(call)
        with preserve_node_meta(), annotate({LABEL: len(self.recording.calls) - 1}):
            result = function(*args, **kwargs)
        call.results = [type_of(tensor) for tensor in tensors_of(result)]
        is_writer = kwargs.get("inplace") or re.fullmatch(r"\w*[^_]_|__i\w+__", function.__name__)
        call.writes_in_place = bool(is_writer and given and result is given[0])
        return result
