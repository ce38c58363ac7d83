"""What state-space models and hybrids keep between tokens: the last inputs of convolutions, and recurrent states.

These have a fixed shape, and start as zeros. They are numbered in the order in which the model uses them.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.recurrences import whole_recurrences
from fxq.ir.linear_attention import linear_attention

CONV, RECURRENT = "conv", "recurrent"
_PLACEHOLDERS = {CONV: (1, 1), RECURRENT: (1, 1, 1)}


class UnknownStateError(Exception):
    """The model keeps a state that a folder cannot carry."""


def is_state(name: str) -> bool:
    return name.endswith((f".{CONV}", f".{RECURRENT}"))


class States:
    """Takes a model through one step. Padding leaves the states as they are.

    Attributes:
        tensors: by names such as "0.conv". Each is replaced by its successor as the model uses it.
    """

    def __init__(self, past: Mapping[str, Tensor], mask: Tensor) -> None:
        """`mask` is that of the new tokens."""
        self.tensors, self._mask = dict(past), mask
        self._numbers = {kind: itertools.count() for kind in _PLACEHOLDERS}
        self._has_recurred = False

    @contextmanager
    def serving(self, model: nn.Module, cache: Any) -> Iterator[None]:
        """The cache then seems empty to the model, which so takes its path for any number of tokens."""
        questions = ("get_conv_state", "get_recurrent_state", "has_previous_state", "is_recording_past")
        vars(cache).update(dict.fromkeys(questions, lambda *_, **__: None))
        vars(cache).update(update_conv_state=self._after_past, update_recurrent_state=self._check_recurrence)
        with whole_recurrences(model, self._recur):
            yield

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Less the batch axis. onnxruntime-genai takes the two kinds in pairs, so a missing one gets a placeholder."""
        shapes = {}
        for kind, placeholder in _PLACEHOLDERS.items():
            found = {tuple(tensor.shape[1:]) for name, tensor in self.tensors.items() if name.endswith(kind)}
            if len(found) > 1:
                raise UnknownStateError(
                    f"onnxruntime-genai takes one shape of {kind} state, and it has {sorted(found)}"
                )
            shapes[kind] = next(iter(found), placeholder)
        numbers = dict.fromkeys(name.partition(".")[0] for name in self.tensors)
        return {f"{number}.{kind}": shape for number in numbers for kind, shape in shapes.items()}

    def _next_name(self, kind: str) -> str:
        return f"{next(self._numbers[kind])}.{kind}"

    def _after_past(self, inputs: Tensor, *_: Any, conv_kernel_size: int | None = None, **__: Any) -> Tensor:
        """A convolution's `inputs`, [batch, channels, length], with the earlier ones before them."""
        if (taps := conv_kernel_size) is None:
            raise UnknownStateError("its convolutions keep their last inputs in a way of their own")
        past = self.tensors.get(name := self._next_name(CONV), inputs.new_zeros(*inputs.shape[:2], taps))
        joined = torch.cat([past, inputs * self._mask[:, None].to(inputs.dtype)], 2)
        counts = nn.functional.pad(self._mask, (taps, 0), value=1).cumsum(1)
        wanted = counts[:, -1:] + torch.arange(1 - taps, 1, device=counts.device)
        last_real = (counts[:, None] < wanted[:, :, None]).sum(2)
        self.tensors[name] = joined.gather(2, last_real[:, None].expand(-1, inputs.shape[1], -1))
        return joined

    def _recur(
        self, zeros: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        is_real, name = self._mask.bool()[:, :, None, None], self._next_name(RECURRENT)
        key, decay = key.where(is_real, 0.0), decay.where(is_real[..., None], 1.0)
        answers, self.tensors[name] = linear_attention(self.tensors.get(name, zeros), query, key, value, decay, beta)
        self._has_recurred = True
        return answers, self.tensors[name]

    def _check_recurrence(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        if not self._has_recurred:
            raise UnknownStateError("its recurrence is neither Mamba's, Mamba-2's nor a gated delta rule")
        self._has_recurred = False
        return state
