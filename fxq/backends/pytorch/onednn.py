"""oneDNN's product of unsigned codes and a signed weight, by the kernel that suits the processor."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.numerics.pairs import LARGEST_PAIR

# From contiguous rows of codes, their zero point, a scale for each column of the result, and a bias.
Product = Callable[[Tensor, int, Tensor, Tensor | None], Tensor]

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")

_ops = torch.ops.onednn
_POINTWISE = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation and groups
_TO_FLOAT: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""


def product_with(weight: Tensor, zero: int) -> Product:
    """`zero` is the zero point to expect. Another gives the right result too.

    Without VNNI, the matrix product lays the weight out anew at each call, and a convolution does not.
    """
    return _convolution_with(weight, zero) if _lacks_vnni() else _matrix_product_with(weight)


def would_saturate(weight: Tensor) -> bool:
    if not _lacks_vnni():
        return False
    pairs = F.pad(weight.movedim(1, -1).int(), (0, weight.shape[1] % 2)).unflatten(-1, (-1, 2))
    return bool(pairs.sum(-1).abs().amax() > LARGEST_PAIR)


@functools.cache
def _lacks_vnni() -> bool:
    """Then the kernels add pairs of products in 16 bits, as `fxq.numerics.pairs` describes."""
    with torch.device("cpu"):
        weight, codes = torch.full((16, 64), 127, dtype=torch.int8), torch.full((16, 64), 255, dtype=torch.uint8)
        return float(_matrix_product_with(weight)(codes, 0, torch.ones(16), None)[0, 0]) != 64 * 127 * 255


def _matrix_product_with(weight: Tensor) -> Product:
    packed, zeros = _ops.qlinear_prepack(weight, None), weight.new_zeros(len(weight), dtype=torch.int64)

    def product(rows: Tensor, zero: int, scales: Tensor, bias: Tensor | None) -> Tensor:
        return _ops.qlinear_pointwise(rows, 1.0, zero, packed, scales, zeros, bias, *_TO_FLOAT)

    return product


def _convolution_with(weight: Tensor, expected_zero: int) -> Product:
    channels = len(weight)
    ones, zeros = weight.new_ones(channels, dtype=torch.float32), weight.new_zeros(channels, dtype=torch.int64)
    packed = _ops.qconv_prepack(weight[:, :, None, None], ones, 1.0, expected_zero, *_POINTWISE, None)

    def product(rows: Tensor, zero: int, scales: Tensor, bias: Tensor | None) -> Tensor:
        count, width = rows.shape
        image = rows.as_strided((1, width, count, 1), (count * width, 1, width, width))  # channels last
        result = _ops.qconv_pointwise(image, 1.0, zero, packed, scales, zeros, bias, *_POINTWISE, *_TO_FLOAT)
        return result.as_strided((count, channels), (channels, 1))

    return product
