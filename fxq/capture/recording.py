"""Observing the calls that the user's own code makes."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.internals import tree_map_only
from fxq.capture.adapters import declared_forward
from fxq.capture.batches import Call, parameters_of
from fxq.capture.tensors import check_dense, is_empty, tensors_in
from fxq.capture.tracing import unwrapped
from fxq.errors import FxqError

_MOST_CALLS = 256
_MOST_BYTES = 512 << 20


@contextmanager
def record(model: nn.Module) -> Iterator[list[Call]]:
    """Collect the arguments of `model`'s calls inside the block, as batches for `quantize` or `prepare_qat`.

    The list keeps a seeded sample of at most 256 calls and 512 MiB. Calls with an empty batch are left out.

    Returns:
        A context manager that yields that list.

    Raises:
        FxqError: if `model` is not an `nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise FxqError(f"Cannot record a {type(model).__name__}. Pass the nn.Module that your loop calls.")
    calls: list[Call] = []
    draws: list[tuple[float, int]] = []  # for each call, a random key and its size
    chance, parameters = random.Random(0), parameters_of(declared_forward(unwrapped(model)))

    @torch.compiler.disable
    def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = parameters.bind(args, kwargs)
        for name, tensor in tensors_in(arguments):
            check_dense(name, tensor)
        if is_empty(arguments):  # as for an expert that no token chose
            return
        with torch.inference_mode(False):
            arguments = _copied(arguments)
        calls.append(Call(arguments))
        draws.append((chance.random(), sum(tensor.nbytes for _, tensor in tensors_in(arguments))))
        while len(calls) > _MOST_CALLS or (len(calls) > 4 and sum(size for _, size in draws) > _MOST_BYTES):
            dropped = draws.index(min(draws))
            del calls[dropped], draws[dropped]

    hook = model.register_forward_pre_hook(keep, with_kwargs=True, prepend=True)  # the model's own are captured
    try:
        yield calls
    finally:
        hook.remove()


def _copied(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The model may go on to write to them, or add its results to a mapping among them, such as a tokenizer's."""
    return tree_map_only(
        (Tensor, Mapping),
        lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else _copied(leaf),
        {**arguments},
    )
