"""GGUF's block types: the format that each holds, and its bytes."""

import functools

import torch
from torch import Tensor

from fxq.numerics.formats import Format

BLOCK = 32

_blocks = functools.partial(Format, granularity=BLOCK, scale="float16")
_UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The first is the default, and the first of each width is the one that a name such as "w4" stands for.
BLOCK_TYPES = {
    "Q8_0": _blocks(8, symmetric=True),
    "Q5_0": _blocks(5, symmetric=True, signed_scale=True),
    "IQ4_NL": _blocks(4, symmetric=True, signed_scale=True, levels=_UNEVEN_LEVELS),
    "Q4_0": _blocks(4, symmetric=True, signed_scale=True),
    "Q4_1": _blocks(4),
}
TYPE_NAMES = {format: name for name, format in BLOCK_TYPES.items()}


def block_bytes(format: Format) -> int:
    return BLOCK * format.bits // 8 + (2 if format.symmetric else 4)


def pack(format: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The bytes of some rows. A block has its scale, its least value unless it is symmetric, and then its codes."""
    codes, scale = codes.unflatten(1, (-1, BLOCK)), scale[..., None]
    floats = scale if format.symmetric else torch.cat([scale, -scale * zero_point[..., None]], -1)
    return torch.cat([floats.half().view(torch.uint8), *_planes(format, codes)], -1).flatten(1)


def _planes(format: Format, codes: Tensor) -> list[Tensor]:
    if format.bits == 8:
        return [codes.to(torch.int8).view(torch.uint8)]
    patterns = format.element.bit_patterns(codes).to(torch.uint8)
    first_half, second_half = (patterns & 15).chunk(2, -1)
    nibbles = first_half | second_half << 4
    if format.bits == 4:
        return [nibbles]
    fifth_bits = (patterns >> 4).unflatten(-1, (-1, 8)) << torch.arange(8, dtype=torch.uint8)
    return [fifth_bits.sum(-1, dtype=torch.uint8), nibbles]
