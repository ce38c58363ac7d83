"""Intercepting the torch calls of the user's module while it runs, to quantize what goes in and comes out."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._support import internals
from fxq.capture.calls import Key, Watcher, innermost, with_forward
from fxq.capture.places import place_of_call
from fxq.errors import FxqError

Formula = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_SCOPE, _EARLIER_FORWARD = "_fxq_scope", "_fxq_earlier_forward"
_PLAIN_NORMS = nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward


@dataclass(eq=False)
class CallHook:
    """What happens at one call. Places count the tensors among its arguments, or among its results.

    Attributes:
        types: of the tensors that the call takes. One with fewer is not the call that was captured.
        before: gives new arguments from those at `read`, for the places in `written`. No place stands for a new bias.
        instead: gives the results from the arguments at `read`, where the quantizers lie inside the call.
        after: for each result, gives it anew.
        writes_back: for a call that writes in place, whether the code goes on with its argument, not its result.
    """

    types: list[torch.dtype]
    writes_in_place: bool
    read: list[int] = field(default_factory=list)
    written: list[list[int]] = field(default_factory=list)
    before: Formula | None = None
    instead: Formula | None = None
    after: dict[int, Formula] = field(default_factory=dict)
    writes_back: bool = True

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors([args, kwargs])
        if function is F.scaled_dot_product_attention and len(tensors) == 3 < len(self.types):
            tensors.append(_implied_mask(self.types[3], *args, **kwargs) if self.instead else tensors[0])
        if len(tensors) < len(self.types) or (self.instead and len(tensors) > len(self.types)):
            return function(*args, **kwargs)
        first, read = tensors[:1], [tensors[place] for place in self.read]
        if self.instead:
            read = [tensor.clone() for tensor in read] if self.writes_in_place else read  # backward may need them
            results = [_as_widest(tensor, read) for tensor in self.instead(read)]
            result: Any = results[0] if len(results) == 1 else tuple(results)
        else:
            bias = None
            for places, tensor in zip(self.written, self.before(read) if self.before else (), strict=True):
                bias = bias if places else _as_widest(tensor, read)
                for place in places:
                    tensors[place] = _as_widest(tensor, read)
            # Its backward pass may need what it wrote.
            if self.writes_in_place and self.writes_back and tensors[0] is first[0]:
                tensors[0] = first[0].clone()
            args, kwargs = _with_tensors([args, kwargs], iter(tensors))
            if bias is not None:
                args, kwargs = ((*args[:2], bias, *args[3:]), kwargs) if args[2:] else (args, {**kwargs, "bias": bias})
            result = function(*args, **kwargs)
        if self.after:
            results = _tensors(result)
            for place, formula in self.after.items():
                results[place] = formula([results[place]])[0].to(results[place].dtype)
            result = _with_tensors(result, iter(results))
        is_left_behind = self.writes_in_place and (self.instead is not None or tensors[0] is not first[0])
        return first[0].copy_(result) if is_left_behind else result


class Table:
    """The hooks of one run of a module, and the tables of the modules that it runs and that have several."""

    def __init__(self, entries: dict[Key, list[Any]]) -> None:
        self.entries = {(name, str(place)): row for (name, place), row in entries.items()}
        self.names, self._given = {name for name, _ in entries}, entries

    def __getstate__(self) -> Any:
        """Its places may find their lines anew, which the plain strings that the compiler needs do not."""
        return (self._given,)

    def __setstate__(self, state: Any) -> None:
        Table.__init__(self, *state)


@dataclass(eq=False)
class _Scope:
    path: str
    usual: Table  # for a module that runs once, or that its caller does not know
    is_shared: bool
    has_weights: bool


def install(module: nn.Module, path: str, first: Table, *, is_shared: bool) -> None:
    """`first` is the table of its first run. If it `is_shared`, it has others, and its caller picks."""
    has_weights = next(module.parameters(), None) is not None
    vars(module).setdefault(_EARLIER_FORWARD, vars(module).get("forward"))
    vars(module)[_SCOPE] = _Scope(path, first, is_shared, has_weights)
    vars(module)["forward"] = with_forward(module, _forward)


def uninstall(module: nn.Module) -> None:
    if is_intercepted(module):
        del vars(module)[_SCOPE], vars(module)["forward"]
        if earlier := vars(module).pop(_EARLIER_FORWARD):
            vars(module)["forward"] = earlier


def is_intercepted(module: nn.Module) -> bool:
    return _SCOPE in vars(module)


def hand_over(norm: nn.Module, successor: nn.Module) -> None:
    """Let `successor` meet the hooks of the norm whose place it takes."""
    if (scope := vars(norm).get(_SCOPE)) is None:
        return
    if type(successor).forward not in _PLAIN_NORMS:
        raise FxqError(
            f"Cannot swap {scope.path} for a {type(successor).__name__}: it would train without the quantizer that it "
            "is deployed with. Swap it before prepare_qat."
        )
    install(successor, scope.path, scope.usual, is_shared=scope.is_shared)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    scope: _Scope = getattr(module, _SCOPE)
    table = scope.usual
    if scope.is_shared and (caller := innermost(_Interceptor)) is not None:
        # A layer that only training calls here is still that layer. A shared ReLU may see values of any size.
        table = caller.entry((scope.path, place_of_call(_METHOD_FILE))) or (table if scope.has_weights else Table({}))
    earlier = getattr(module, _EARLIER_FORWARD)
    forward = functools.partial(type(module).forward, module) if earlier is None else earlier
    if earlier is None and type(module).forward in _PLAIN_NORMS:
        return _run_norm(table, module, forward, *args, **kwargs)
    return _run(table, {}, forward, *args, **kwargs)


def _run_norm(table: Table, norm: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """All of it counts as `F.batch_norm`, which a SyncBatchNorm calls on another line, or across ranks not at all."""
    hooks = [entries[0] for (name, _), entries in table.entries.items() if name == "batch_norm"]
    arguments = input, norm.running_mean, norm.running_var, norm.weight, norm.bias
    return hooks[0](lambda values, *_: forward(values), arguments, {}) if hooks else forward(input)


def _run(table: Table, counts: dict[Key, int], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Interceptor(table, dict(counts)):
        return function(*args, **kwargs)


class _Interceptor(Watcher):
    def __init__(self, table: Table, counts: dict[Key, int]) -> None:
        super().__init__()
        self._table, self._counts = table, counts
        self._followed: list[object] = []

    def nested(self, place: str) -> Watcher:
        inner = _Interceptor(self._table, self._counts)
        inner.place = place
        return inner

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.multi_head_attention_forward:
            return self.run_attention(place_of_call(__file__), args, kwargs)
        name = getattr(function, "__name__", "")
        hook = self.entry((name, self.place or place_of_call(__file__))) if name in self._table.names else None
        return function(*args, **kwargs) if hook is None else hook(function, args, kwargs)

    def entry(self, key: Key) -> Any:
        """A loop that runs longer than it did in the capture goes on with its last."""
        if key not in self._table.entries:
            return None
        if not torch.compiler.is_compiling():
            self._follow_into_recomputation()
        if len(entries := self._table.entries[key]) == 1:  # the compiler allows no counting inside a checkpoint
            return entries[0]
        self._counts[key] = self._counts.get(key, 0) + 1
        return entries[min(self._counts[key], len(entries)) - 1]

    def _follow_into_recomputation(self) -> None:
        """A function that this module checkpoints runs again in the backward pass, and must meet the same hooks."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is _run.__code__:
                return
            if (found := internals.recomputation(frame)) and not any(known is found[0] for known in self._followed):
                self._followed.append(found[0])
                setattr(*found, functools.partial(_run, self._table, dict(self._counts), getattr(*found)))


_METHOD_FILE = inspect.getfile(with_forward)


def _implied_mask(type: torch.dtype, query: Tensor, key: Tensor, *_: Any, is_causal: bool = False, **__: Any) -> Tensor:
    """transformers leaves out a mask that the call does not need, except while it is captured."""
    visible = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    visible = visible.tril() if is_causal else visible
    return visible if type == torch.bool else visible.float().log()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        return [tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    if isinstance(value, list | tuple) and _tensors(value):
        return type(value)([_with_tensors(item, tensors) for item in value])
    return next(tensors) if isinstance(value, Tensor) else value


def _as_widest(tensor: Tensor, given: list[Tensor]) -> Tensor:
    """Quantizers compute in float32, whatever type the model is run in."""
    types = [other.dtype for other in given if other.is_floating_point()]
    return tensor if not types or torch.float32 in types or not tensor.is_floating_point() else tensor.to(types[-1])
