"""Fourier transforms.

All become two-sided transforms of a complex matrix's rows. OpenVINO transforms axis 1 whichever the file names, and
gets one-sided transforms wrong. For those, ONNX also infers wrong shapes at a dynamic length.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.internals import fft_of_complex
from fxq.onnx.operators.building import along, as_tensor
from fxq.onnx.operators.complex_numbers import parts
from fxq.onnx.operators.table import corrects


def _mirrored(half: Tensor, axis: int, length: int) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""
    bins = torch.arange(length)
    sources = bins.minimum(as_tensor(length, torch.int64) - bins)
    real, imaginary = (part.index_select(axis, sources) for part in parts(half))
    return torch.complex(real, imaginary * along(1 - 2 * (sources < bins).to(real.dtype), axis, half.dim()))


def _transformed(values: Tensor, axes: Sequence[int], normalization: int, forward: bool) -> Tensor:
    """One axis at a time, as the rows of a matrix."""
    for axis in axes:
        real, imaginary = (part.transpose(axis, -1) for part in parts(values))
        rows = torch.complex(*(part.reshape(-1, real.shape[-1]) for part in (real, imaginary)))
        results = parts(fft_of_complex(rows, [1], normalization, forward))
        values = torch.complex(*(part.reshape(real.shape).transpose(axis, -1) for part in results))
    return values


@corrects("_fft_c2c")
def _complex_fft(values: Tensor, axes: Sequence[int], normalization: int, forward: bool) -> Tensor | None:
    is_of_rows = values.dim() == 2 and list(axes) == [1]
    return None if is_of_rows else _transformed(values, axes, normalization, forward)


@corrects("_fft_r2c")
def _real_fft(values: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = axes
    spectrum = _transformed(torch.complex(values, torch.zeros_like(values)), [last], normalization, True)
    if onesided:
        spectrum = torch.complex(*(part.narrow(last, 0, values.shape[last] // 2 + 1) for part in parts(spectrum)))
    return _transformed(spectrum, others, normalization, True)


@corrects("_fft_c2r")
def _inverse_real_fft(half: Tensor, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    *others, last = axes
    whole = _mirrored(_transformed(half, others, normalization, False), last, length)
    return parts(_transformed(whole, [last], normalization, False))[0]


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Frames on the last two axes, added up at distances of `hop`. Zeros fill the last hop."""
    hops = -(-frames.shape[-1] // hop)
    pieces = F.pad(frames, (0, hops * hop - frames.shape[-1])).unflatten(-1, (hops, hop))
    first, *later = (F.pad(pieces.select(-2, late), (0, 0, late, hops - 1 - late)) for late in range(hops))
    return sum(later, first).flatten(-2)


@corrects("istft")
def _istft(
    spectrum: Tensor,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor | None,
    centred: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    returns_complex: bool,
) -> Tensor:
    hop, window_length, count = hop or size // 4, window_length or size, spectrum.shape[-1]
    window = torch.ones(window_length) if window is None else window
    window = F.pad(window, ((size - window_length) // 2, (size - window_length + 1) // 2))
    spectrum = spectrum.transpose(-1, -2)
    whole = spectrum if returns_complex else _mirrored(spectrum, -1, size)
    frames = parts(torch.fft.ifft(whole, norm="ortho" if normalized else None))
    start = size // 2 if centred else 0
    covered = size + hop * (count - 1)
    end: Any = covered - start if length is None else torch.sym_min(covered, start + length)
    envelope = _overlap_add(window.square().expand(count, size), hop)[start:end]
    waves = [_overlap_add(part * window, hop)[..., start:end] / envelope for part in frames[: 1 + returns_complex]]
    if length is not None:
        waves = [F.pad(wave, (0, start + length - end)) for wave in waves]
    return torch.complex(*waves) if returns_complex else waves[0]
