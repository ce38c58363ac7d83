"""Capturing packed sequences, whose own operators `torch.export` cannot trace.

A recurrent layer runs on the padded steps instead, one direction at a time. The graph holds only ordinary operators,
and the packed rows are computed only for a model that reads them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxq._support import internals
from fxq._support.internals import statically_known_true
from fxq.errors import FxqError

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def unpacking_sequences(model: nn.Module) -> AbstractContextManager[object]:
    """Trace `model`, which must be a copy, inside this."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        vars(layer)["check_forward_args"] = partial(_check_unless_packed, layer.check_forward_args)
    return _Unpacking() if layers else nullcontext()  # the mode costs time at every call


def _check_unless_packed(check: Callable[..., None], steps: Tensor, state: Any, batch_sizes: Tensor | None) -> None:
    """The check of a packed sequence would fix the batch size."""
    if batch_sizes is None:
        check(steps, state, batch_sizes)


@dataclass(frozen=True)
class _Layout:
    """Where the sequences lie in tensors of [step, sequence, ...]."""

    lengths: Tensor
    is_step: Tensor

    def filled(self, padded: Tensor, filler: float = 0.0) -> Tensor:
        return padded.masked_fill(~self.is_step.reshape(*self.is_step.shape, *[1] * (padded.dim() - 2)), filler)

    def reversed(self, padded: Tensor) -> Tensor:
        """Each sequence from its own end, with the padding still behind it."""
        steps = torch.arange(padded.shape[0], device=padded.device).unsqueeze(1)
        return padded.gather(0, torch.where(self.is_step, self.lengths - 1 - steps, steps)[..., None].expand_as(padded))

    def last(self, padded: Tensor) -> Tensor:
        return padded.gather(0, (self.lengths - 1)[None, :, None].expand(1, *padded.shape[1:]))


class _Unpacking(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[Tensor, _Layout] = {}  # by the `batch_sizes` of a sequence
        self._padded: dict[Tensor, tuple[Tensor, int]] = {}  # by its `data`, with the count of writes to that

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is internals.pack_padded:
            return self._pack(*args)
        if func is internals.pad_packed:
            return self._pad(*args)
        if func in _RECURRENT and len(args) == 9 and not isinstance(args[3], bool):  # the overload for packed input
            return self._recur(func, *args)
        if func is Tensor.__getitem__ and args[0] in self._layouts and type(args[1]) is int and args[1] == 0:
            return self._layouts[args[0]].lengths.shape[0]
        return func(*args, **(kwargs or {}))

    def _pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        padded, lengths = padded.transpose(0, 1) if batch_first else padded, lengths.to(padded.device)
        layout = _Layout(lengths, torch.arange(padded.shape[0], device=padded.device).unsqueeze(1) < lengths)
        longest: Any = lengths.max().item()
        internals.require(longest >= 1, "A packed sequence is empty.")
        internals.require(longest <= padded.shape[0], "A length exceeds the padded sequences.")
        batch_sizes = layout.is_step.sum(1)[:longest].cpu()
        self._layouts[batch_sizes] = layout
        return self._rows(padded, layout), batch_sizes

    def _pad(self, rows: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, total: int) -> Any:
        padded, layout = self._unpacked(rows, batch_sizes)
        padded = layout.filled(padded, filler)
        if internals.example_of(total) is None:  # the longest sequence
            padded = padded[:total]
        elif not statically_known_true(total == padded.shape[0]):
            padded = F.pad(padded, [*[0, 0] * (padded.dim() - 1), 0, total - padded.shape[0]], value=filler)
        return padded.transpose(0, 1) if batch_first else padded, layout.lengths.cpu()

    def _recur(
        self, func: Any, rows: Tensor, batch_sizes: Tensor, state: Any, parameters: Sequence[Tensor], *settings: Any
    ) -> tuple[Tensor, ...]:
        has_biases, layers, dropout, training, bidirectional = settings
        steps, layout = self._unpacked(rows, batch_sizes)
        states, directions = state if func is torch.lstm else [state], 1 + bidirectional
        each = len(parameters) // (layers * directions)
        last_states = []
        for layer in range(layers):
            steps = F.dropout(steps, dropout, training) if layer and dropout else steps
            outputs = []
            for backward, index in enumerate(range(layer * directions, (layer + 1) * directions)):
                read = layout.reversed(steps) if backward else steps
                weights = parameters[index * each : (index + 1) * each]
                first = [initial[index : index + 1] for initial in states]
                start = first if func is torch.lstm else first[0]
                hidden = func(read, start, weights, has_biases, 1, 0.0, training, False, False)[0]
                cell = [_last_cell(read, hidden, first, weights, layout)] if func is torch.lstm else []
                last_states.append([layout.last(hidden), *cell])
                outputs.append(layout.reversed(hidden) if backward else hidden)
            steps = torch.cat(outputs, -1)
        return self._rows(steps, layout), *(torch.cat(parts) for parts in zip(*last_states, strict=True))

    def _rows(self, padded: Tensor, layout: _Layout) -> Tensor:
        rows = padded[layout.is_step]
        self._padded[rows] = padded, internals.writes_to(rows)
        return rows

    def _unpacked(self, rows: Tensor, batch_sizes: Tensor) -> tuple[Tensor, _Layout]:
        if (layout := self._layouts.get(batch_sizes)) is None:
            raise FxqError(
                "The model reads a PackedSequence that it did not pack itself. Give it the padded steps and their "
                "lengths, and call pack_padded_sequence in its forward."
            )
        padded, writes = self._padded.get(rows, (None, None))
        if padded is None or writes != internals.writes_to(rows):
            padded = rows.new_zeros(*layout.is_step.shape, *rows.shape[1:]).index_put((layout.is_step,), rows)
        return padded, layout


def _last_cell(
    steps: Tensor, hidden: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], layout: _Layout
) -> Tensor:
    """An LSTM's cell state at the end of each sequence. The operator gives it only after the padding.

    With every hidden state known, it is the sum of what entered at each step, less what was forgotten since.
    """
    biases = weights[2:4] if len(weights) > 3 else (None, None)
    earlier = torch.cat([first[0], hidden])[:-1]
    gates = F.linear(steps, weights[0], biases[0]) + F.linear(earlier, weights[1], biases[1])
    entry, forget, candidate, _ = gates.chunk(4, -1)
    entered = torch.cat([first[1], layout.filled(entry.sigmoid() * candidate.tanh())])
    log_kept = F.pad(layout.filled(F.logsigmoid(forget)).flip(0).cumsum(0).flip(0), (0, 0, 0, 0, 0, 1))
    return (entered * log_kept.exp()).sum(0, keepdim=True)
