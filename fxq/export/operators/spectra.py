"""Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.internals import fft_of_complex, fft_of_reals
from fxq.export.operators.building import along, as_tensor, is_static
from fxq.export.operators.complex_numbers import parts
from fxq.export.operators.table import corrects


def _mirrored(half: Tensor, axis: int, length: int) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""
    bins = torch.arange(length)
    sources = bins.minimum(as_tensor(length, torch.int64) - bins)
    real, imaginary = (part.index_select(axis, sources) for part in parts(half))
    return torch.complex(real, imaginary * along(1 - 2 * (sources < bins).to(real.dtype), axis, half.dim()))


@corrects("_fft_r2c")
def _real_fft(values: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Tensor | None:
    """One axis first, so that the file states the shape in between. ONNX infers a wrong one at a dynamic length."""
    *others, last = axes
    if not others or is_static(values.shape[last]):
        return None
    half = fft_of_reals(values, [last], normalization, onesided)
    return fft_of_complex(half, others, normalization, True)


@corrects("_fft_c2r")
def _inverse_real_fft(half: Tensor, axes: Sequence[int], normalization: int, length: int) -> Tensor | None:
    """ONNX infers a wrong shape for a one-sided inverse of dynamic length, and ONNX Runtime then fails."""
    if is_static(length):
        return None
    *others, last = axes
    if others:
        half = fft_of_complex(half, others, normalization, False)
    return parts(fft_of_complex(_mirrored(half, last, length), [last], normalization, False))[0]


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
    # As a matrix, since OpenVINO transforms axis 1 whichever the file names.
    rows = torch.complex(*(part.reshape(-1, size) for part in parts(whole)))
    frames = [part.reshape(whole.shape) for part in parts(torch.fft.ifft(rows, norm="ortho" if normalized else None))]
    start = size // 2 if centred else 0
    covered = size + hop * (count - 1)
    end: Any = covered - start if length is None else torch.sym_min(covered, start + length)
    envelope = _overlap_add(window.square().expand(count, size), hop)[start:end]
    waves = [_overlap_add(part * window, hop)[..., start:end] / envelope for part in frames[: 1 + returns_complex]]
    if length is not None:
        waves = [F.pad(wave, (0, start + length - end)) for wave in waves]
    return torch.complex(*waves) if returns_complex else waves[0]
