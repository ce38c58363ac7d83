"""Results of the right shape, for operators whose own shape inference fixes a length or reads values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _recurrent(steps: Tensor, state: Tensor | Sequence[Tensor], parameters: Sequence[Tensor], *settings: Any) -> Any:
    *_, bidirectional, batch_first = settings
    states = [state] if isinstance(state, Tensor) else state
    steps = steps.transpose(0, 1) if batch_first else steps
    if steps.shape[2] != parameters[0].shape[1] or any(part.shape[1] != steps.shape[1] for part in states):
        raise ValueError("the input does not fit the weights or the state")
    outputs = steps.new_empty(*steps.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return outputs.transpose(0, 1) if batch_first else outputs, *(part.new_empty(part.shape) for part in states)


def _istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if length is None:
        length = (hop_length or n_fft // 4) * (spectrum.shape[-1] - 1) + (n_fft % 2 if center else n_fft)
    dtype = spectrum.dtype if return_complex else spectrum.dtype.to_real()
    return spectrum.new_empty(*spectrum.shape[:-2], length, dtype=dtype)


def end_padding(span: int, stride: int, padding: int) -> int:
    """What gives a pool as many windows as `ceil_mode` does. Each must start before the padding at the end."""
    return min(padding + stride - 1, span - 1)


def _max_pool1d(values: Tensor, *settings: Any, **named: Any) -> Tensor:
    return _aten.max_pool1d_with_indices.default(values, *settings, **named)[0]


RESULT_SHAPES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input), _recurrent),
    _aten.istft.default: _istft,
    _aten.max_pool1d.default: _max_pool1d,
}
