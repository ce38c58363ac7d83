"""A copy of the user's model without the weights that its graph holds."""

import copy
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from fxq._support.deferred import has_deferred
from fxq.capture.shallow import shallow_copy
from fxq.capture.skeleton import is_transformers_model
from fxq.ir.graph import Graph
from fxq.modules.tying import named_tensors
from fxq.modules.whereabouts import Whereabouts, find_weights


@dataclass(frozen=True)
class HollowModel:
    """`model` has the `weights`, by their paths, on the meta device, and its other tensors on the CPU."""

    model: nn.Module
    weights: Mapping[str, Whereabouts]

    @classmethod
    @torch.no_grad()
    def of(cls, model: object, graph: Graph) -> Self | None:
        """None if the model has no code of its own. Nor for a language model, which is large and has a skeleton."""
        if not isinstance(model, nn.Module) or isinstance(model, Graph | fx.GraphModule):
            return None
        if has_deferred(model) or (is_transformers_model(model) and model.can_generate()):  # type: ignore[operator]
            return None
        weights, copies = find_weights(model, graph), dict[int, Tensor]()
        for path, tensor in named_tensors(model).items():
            value = tensor.detach().to("meta" if path in weights else "cpu", copy=True)
            copies[id(tensor)] = nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value
        return cls(_copy(model, copies), weights)

    def fits(self, graph: Graph) -> bool:
        """Whether that still holds the weights. The user may have edited it."""
        return all(piece.is_in(graph) for found in self.weights.values() for piece in found.pieces)

    def copy_of_model(self, device: torch.device) -> nn.Module:
        tensors = named_tensors(self.model).values()
        copies = {id(tensor): copy.deepcopy(tensor) for tensor in tensors}
        for tensor in (tensor for tensor in copies.values() if not tensor.is_meta):
            tensor.data = tensor.data.to(device)
        return _copy(self.model, copies)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A simulation pickles even if the user's model does not. It then converts as a loaded one does."""
        try:
            return _unpickled, (pickle.dumps(self.model), self.weights)
        except (pickle.PicklingError, AttributeError, RuntimeError, TypeError):
            return type(None), ()


def _unpickled(model: bytes, weights: Mapping[str, Whereabouts]) -> HollowModel | None:
    try:
        return HollowModel(pickle.loads(model), weights)
    except (AttributeError, ImportError):  # this program lacks its class
        return None


def _copy(model: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """Its closures and its other objects lead to its own modules. What cannot be copied, such as a lock, is shared."""
    copied = shallow_copy(model, tensors)
    pairs = list(zip(model.modules(), copied.modules(), strict=True))
    memo: dict[int, Any] = {**tensors, **{id(old): new for old, new in pairs}}
    for old, new in pairs:
        for name, value in vars(old).items():
            if vars(new).get(name) is value and (hasattr(value, "__dict__") or isinstance(value, Tensor)):
                with suppress(Exception):  # whatever the user's object raises
                    vars(new)[name] = copy.deepcopy(value, trial := dict(memo))
                    memo = trial
    return copied
