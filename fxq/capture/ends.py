"""Which parts hold the first and the last layers of a model that is not captured whole."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxq.capture.calls import tensors_of

_LAYER_FUNCTION = re.compile(r"conv|linear|matmul|mm$|einsum|attention_forward|lstm|gru|rnn")


class Ends(NamedTuple):
    """Whether a graph holds the model's first layer, and whether no layer follows its own last ones."""

    first: bool
    last: bool


BOTH_ENDS = Ends(True, True)


@contextmanager
def finding_ends(model: nn.Module, paths: Sequence[str]) -> Iterator[dict[str, Ends]]:
    """Call the model inside. The result is filled at the end."""
    flow, found = _Flow(), dict[str, Ends]()
    with ExitStack() as stack:
        for path in paths:
            part = model.get_submodule(path)
            stack.enter_context(part.register_forward_pre_hook(lambda *_, path=path: flow.inside.append(path)))
            stack.enter_context(part.register_forward_hook(lambda _, __, result: flow.leave(result)))
        with flow:
            yield found
    found.update({path: Ends(flow.starts == [path], path not in flow.followed) for path in paths})


class _Flow(TorchFunctionMode):
    """Follows each part's results through the model's calls."""

    def __init__(self) -> None:
        super().__init__()
        self.inside: list[str] = []
        self.starts: list[str] | None = None
        self.followed: set[str] = set()
        self._sources = WeakIdKeyDictionary()

    def leave(self, result: Any) -> None:
        self._mark(result, {self.inside.pop()})

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors, name = tensors_of((args, kwargs)), getattr(function, "__name__", "")
        sources = {source for tensor in tensors for source in self._sources.get(tensor, ())}
        if _LAYER_FUNCTION.search(name) and any(isinstance(t, nn.Parameter) and t.dim() > 1 for t in tensors):
            self.starts = self.inside[:] if self.starts is None else self.starts
            self.followed |= sources - set(self.inside)
        result = function(*args, **kwargs or {})
        self._mark(args[0] if name == "__setitem__" else result, sources)
        return result

    def _mark(self, result: Any, sources: set[str]) -> None:
        for tensor in tensors_of(result) if sources else ():
            self._sources[tensor] = sources | self._sources.get(tensor, set())
