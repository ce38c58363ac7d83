"""A language model that is too large to copy. Its graph reads the user's own weights whenever it needs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import Deferred
from fxq._support.internals import writes_to
from fxq._support.memory import Rows
from fxq.capture.shallow import shallow_copy
from fxq.capture.skeleton import is_transformers_model
from fxq.errors import FxqError

_MOST_WEIGHTS_HELD = 400_000_000
_SMALLEST_DEFERRED = 1 << 16  # elements
_WATCHED = 256  # values of a weight, since a write through `data` is not counted


def is_large(model: Any) -> bool:
    """Holding weights is faster than working them out at each use. The result is the same."""
    return is_transformers_model(model) and model.can_generate() and model.num_parameters() > _MOST_WEIGHTS_HELD


def is_worth_deferring(weight: Tensor) -> bool:
    return weight.numel() >= _SMALLEST_DEFERRED and weight.is_floating_point()


def deferred_if_large(model: nn.Module) -> nn.Module:
    """Itself, or a copy whose weights take no memory."""
    if not is_large(model):
        return model
    deferred = {
        id(weight): nn.Parameter(Deferred.of_rows(_reader(path, weight), weight), requires_grad=False)
        for path, weight in model.named_parameters()
        if type(weight) is nn.Parameter and not weight.is_meta and is_worth_deferring(weight)
    }
    return shallow_copy(model, deferred)


def _reader(path: str, weight: Tensor) -> Callable[[Rows], Tensor]:
    values = weight.detach()
    watched = torch.arange(0, values.numel(), values.numel() // _WATCHED + 1, device=values.device)
    writes, seen = writes_to(values), values.take(watched)

    def read(rows: Rows) -> Tensor:
        if writes_to(values) != writes or not values.take(watched).allclose(seen, 0, 0, equal_nan=True):
            raise FxqError(
                f"The weight {path!r} has changed since its model was quantized, and so large a model is not copied. "
                "Quantize it again, and export, save or convert the result before you change the model."
            )
        return values[rows].clone()  # what was read last is kept for a while

    return read
