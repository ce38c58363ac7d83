"""Weights as ONNX Runtime's MatMulNBits takes them: unsigned, in blocks, with 4-bit codes two to a byte."""

from torch import Tensor

from fxq.numerics.formats import Format
from fxq.numerics.quantizers import in_blocks

DOMAIN = "com.microsoft"


def stored_bits(format: Format) -> int:
    return 4 if format.bits <= 4 else 8


def packed(codes: Tensor, format: Format) -> Tensor:
    """Bytes along the last axis. Of two codes that share one, the first takes the low half."""
    unsigned = codes + 2 ** (stored_bits(format) - 1) if format.symmetric else codes
    if stored_bits(format) == 8:
        return unsigned
    low, high = in_blocks(unsigned, 2).unbind(-1)
    return low + 16 * high
