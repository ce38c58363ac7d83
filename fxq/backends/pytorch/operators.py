"""PyTorch's integer kernels, as operators that take plain tensors. So a model that calls them compiles and exports.

A kernel wants its weight in a layout that depends on the processor. That is made at the first call, and kept for as
long as the weight lives unchanged. The CUDA kernels have not yet run on a GPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxq._support import internals
from fxq._support.precision import without_autocast
from fxq.backends.pytorch.onednn import HAS_ONEDNN, Product, product_with, would_saturate
from fxq.backends.pytorch.packing import dequantized
from fxq.numerics.elements import one_to_a_byte

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

_onednn = torch.ops.onednn
# With more rows than these, unpacking the weight for a float product is the faster.
_MOST_ROWS_AT_4_BITS, _MOST_ROWS_ON_BYTES = 48, 4
_MOST_WEIGHTS_ON_BYTES = 1 << 22
_FEWEST_ROWS_ON_CUDA = 17
_DIGIT = 127
# Around this, float32 has only whole numbers. Adding it rounds, half to even, and leaves the code in the lowest byte.
_WHOLE = 1.5 * 2**23

_layouts = WeakIdKeyDictionary()


def _operator(result: Callable[..., Tensor]) -> Callable[[_Function], _Function]:
    """`result` gives an empty one of the right type. Outside a trace, the dispatcher's time is spared."""

    def define(function: _Function) -> _Function:
        exact = without_autocast()(function)  # sums of codes overflow float16
        operator = torch.library.custom_op(
            f"fxq::{function.__name__}",
            exact,
            mutates_args=(),
            schema=torch.library.infer_schema(function, mutates_args=()),
        )
        operator.register_fake(result)

        @functools.wraps(function)
        def call(*args: Any) -> Tensor:
            return operator(*args) if torch.compiler.is_compiling() else exact(*args)

        return cast(_Function, call)

    return define


def _laid_out(kernel: object, make: Callable[[], Any], weight: Tensor, *others: Tensor | None) -> Any:
    versions = [(id(tensor), internals.writes_to(tensor)) for tensor in (weight, *others) if tensor is not None]
    known = _layouts.setdefault(weight, {})
    if kernel not in known or known[kernel][0] != versions:
        known[kernel] = versions, make()
    return known[kernel][1]


def _signed(weight: Tensor, width: int) -> Tensor:
    return one_to_a_byte(weight, width).to(torch.int8) - 8 if weight.dtype == torch.uint8 else weight


def encoded(steps: Tensor, zero_point: Tensor, highest: int = 255) -> Tensor:
    """Overwrites `steps`. It avoids the cast from floats to bytes, which PyTorch does not vectorize."""
    raised = steps.add_(_WHOLE).add_(zero_point)
    return raised.clamp_(_WHOLE, _WHOLE + highest).view(torch.int32).to(torch.uint8)


def _product_result(values: Tensor, weight: Tensor, *_: object) -> Tensor:
    return values.new_empty(*values.shape[:-1], weight.shape[0], dtype=torch.float32)


@_operator(_product_result)
def int8_linear(
    codes: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, scale: Tensor, zero: Tensor
) -> Tensor:
    """Of uint8 codes and a symmetric weight, with one of `scales` for each row. It scales as `fxq.ir.sums` does."""
    rows, steps = codes.reshape(-1, width := codes.shape[-1]).contiguous(), scales * scale

    def lay_out() -> Product | None:
        return None if would_saturate(signed := _signed(weight, width)) else product_with(signed, int(zero))

    if rows.numel() and rows.is_cpu and HAS_ONEDNN and (product := _laid_out("linear", lay_out, weight)):
        result = product(rows, int(zero), steps, bias)
    elif len(rows) and rows.is_cuda and not (width % 8 or len(weight) % 8):
        result = product_of_signed_bytes(rows, weight, zero) * steps
        result = result if bias is None else result.add_(bias)
    else:
        result = F.linear(rows - zero, _signed(weight, width).float()).mul_(steps)
        result = result if bias is None else result.add_(bias)
    return result.view(*codes.shape[:-1], weight.shape[0])


def product_of_signed_bytes(rows: Tensor, weight: Tensor, zero: Tensor) -> Tensor:
    """CUDA's kernel takes no unsigned codes and no zero point, so both move into the sums of the weight's rows."""

    def lay_out() -> tuple[Tensor | None, Tensor]:
        signed = _signed(weight, rows.shape[1])
        return None if signed is weight else signed, signed.sum(1, dtype=torch.int32)

    signed, sums = _laid_out("signed", lay_out, weight)
    padded = F.pad((rows ^ 128).view(torch.int8), (0, 0, 0, max(0, _FEWEST_ROWS_ON_CUDA - len(rows))))
    return internals.int_mm(padded, (weight if signed is None else signed).T)[: len(rows)] + (128 - zero.int()) * sums


def is_plain_int8(weight: Tensor, zero_points: Tensor | None, block: int) -> bool:
    return weight.dtype == torch.int8 and zero_points is None and not block


def has_4_bit_kernel(shape: Sequence[int], block: int) -> bool:
    return block in (32, 64, 128, 256) and not (shape[1] % block or shape[0] % 16)


@_operator(_product_result)
def packed_linear(values: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor | None, block: int) -> Tensor:
    """Of floats and any packed matrix, as `PackedWeight` holds it."""
    rows = values.reshape(-1, width := values.shape[-1]).contiguous()
    is_int8 = is_plain_int8(weight, zero_points, block) and rows.is_cpu and HAS_ONEDNN
    is_int4 = weight.dtype == torch.uint8 and has_4_bit_kernel((len(weight), width), block)
    if is_int4 and zero_points is not None and 0 < len(rows) <= _MOST_ROWS_AT_4_BITS and _has_bfloat16(rows):
        result = _int4_product(rows, weight, scales, zero_points, block)
    elif (
        is_int8 and 0 < len(rows) <= _MOST_ROWS_ON_BYTES and weight.numel() <= _MOST_WEIGHTS_ON_BYTES and not width % 32
    ):
        ones = _laid_out("ones", lambda: weight.new_ones(len(weight), dtype=torch.bfloat16), weight)
        result = internals.int8_weight_mm(rows.bfloat16(), weight, ones) * scales.flatten()
    elif is_int8 and len(rows):
        result = _product_in_two_digits(rows.float(), weight, scales.flatten().expand(len(weight)).contiguous())
    else:
        result = F.linear(rows.float(), dequantized(weight, (len(weight), width), scales, zero_points, block))
    return result.float().view(*values.shape[:-1], len(weight))


def _has_bfloat16(rows: Tensor) -> bool:
    return rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0))


def _int4_product(rows: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor, block: int) -> Tensor:
    """The kernels compute `(code - 8) * scale + offset`, and are fast only in bfloat16."""

    def lay_out() -> tuple[Tensor, Tensor]:
        grid = torch.stack([scales, (8 - zero_points.float()) * scales], -1).transpose(0, 1).bfloat16().contiguous()
        if rows.is_cpu:
            return internals.pack_int4_on_cpu(one_to_a_byte(weight, rows.shape[1]).int(), 1), grid
        tiles = next(count for count in (8, 4, 2) if not rows.shape[1] % (16 * count))
        return internals.pack_int4_on_cuda(weight << 4 | weight >> 4, tiles), grid  # the first code in the high half

    packed, grid = _laid_out("int4", lay_out, weight, scales, zero_points)
    return (internals.int4_mm_on_cpu if rows.is_cpu else internals.int4_mm_on_cuda)(
        rows.bfloat16(), packed, block, grid
    )


def _product_in_two_digits(rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Each row as two of 7 bits, which cannot saturate, and together are finer than the weight's rounding."""
    step = rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny * 64) / 63
    exact = rows / step
    coarse = exact.round()
    digits = torch.cat([coarse, exact.sub_(coarse).mul_(_DIGIT - 1).round_()]).add_(64).to(torch.uint8)
    product = _laid_out("digits", lambda: product_with(weight, 64), weight)
    first, second = product(digits, 64, scales, None).chunk(2)
    return torch.add(first, second, alpha=1 / (_DIGIT - 1)).mul_(step)


def _layout(rank: int) -> torch.memory_format:
    return torch.channels_last if rank == 4 else torch.contiguous_format


def _convolution_result(codes: Tensor, _: Tensor, shape: Sequence[int], *rest: Any) -> Tensor:
    stride, padding, dilation, groups, output_scale = rest[4:9]
    floats = torch.convolution(
        codes.float(), codes.new_empty(shape).float(), None, stride, padding, dilation, False, [0] * len(stride), groups
    )
    return floats.to(torch.float32 if output_scale is None else torch.uint8, memory_format=_layout(codes.dim()))


@_operator(_convolution_result)
def int8_convolution(
    codes: Tensor,
    weight: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    zero: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_scale: Tensor | None,
    output_zero: Tensor | None,
    relu: bool,
) -> Tensor:
    """It gives codes if it is given their scale and zero point."""

    def signed() -> Tensor:
        return _signed(weight, torch.Size(shape[1:]).numel()).reshape(shape)

    def lay_out() -> Tensor | None:
        if shape[1] > 1 and would_saturate(signed()):
            return None
        return _onednn.qconv_prepack(signed(), scales, float(scale), int(zero), *settings, list(codes.shape))

    settings, layout = (stride, padding, dilation, groups), _layout(codes.dim())
    output = None if output_scale is None or output_zero is None else (output_scale, output_zero)
    if len(codes) and codes.is_cpu and HAS_ONEDNN and (packed := _laid_out(str(settings), lay_out, weight)) is not None:
        zeros = torch.zeros_like(scales, dtype=torch.int64)
        operands = codes.contiguous(memory_format=layout), float(scale), int(zero), packed, scales, zeros, bias
        grid = (float(output[0]), int(output[1]), torch.uint8) if output else (1.0, 0, torch.float32)
        fuses_relu = relu and len(stride) < 3  # oneDNN's kernel for volumes has none
        result = _onednn.qconv_pointwise(*operands, *settings, *grid, "relu" if fuses_relu else "none", [], "")
        result = result.clamp_(min=grid[1]) if relu and not fuses_relu else result
    else:
        # Codes are whole numbers that TF32 holds exactly, so the scales come afterwards.
        spare, per_channel = [0] * len(stride), (-1, *[1] * len(stride))
        sums = torch.convolution(codes - zero, signed().float(), None, stride, padding, dilation, False, spare, groups)
        result = sums.mul_((scales * scale).view(per_channel))
        result = result if bias is None else result.add_(bias.view(per_channel))
        result = result.relu_() if relu else result
        result = encoded(result.div_(output[0]), output[1]) if output else result
    return result.contiguous(memory_format=layout)


@_operator(lambda codes, *_: torch.empty_like(codes, memory_format=_layout(codes.dim())))
def int8_add(codes: Tensor, others: Tensor, scales: Sequence[Tensor], zeros: Sequence[Tensor], relu: bool) -> Tensor:
    """Of two tensors of one shape. The scales and zero points are theirs, and then the result's.

    `onednn.qadd` takes codes from 128 on for negative with AVX-512. So one passes through a convolution that changes
    nothing, whose kernel adds the other.
    """
    layout = _layout(codes.dim())
    if not (codes.is_cpu and HAS_ONEDNN and codes.dim() == 4 and codes.numel()):
        total = (codes - zeros[0]) * scales[0] + (others - zeros[1]) * scales[1]
        return encoded((total.relu_() if relu else total) / scales[2], zeros[2]).contiguous(memory_format=layout)
    first, second, result = ((float(scale), int(zero)) for scale, zero in zip(scales, zeros, strict=True))
    total, settings = others.clone(memory_format=layout), ([1, 1], [0, 0], [1, 1], codes.shape[1])
    operands = codes.contiguous(memory_format=layout), *first, *_identity(codes.shape[1]), total, None
    after: Any = "sum", None, "relu" if relu else "none", [], ""
    return _onednn.qconv2d_pointwise.binary(*operands, *settings, *result, torch.uint8, *second, *after)


@functools.lru_cache(maxsize=64)
def _identity(channels: int) -> tuple[Tensor, Tensor, Tensor]:
    scales = torch.ones(channels, device="cpu")
    weight = scales.to(torch.int8).view(-1, 1, 1, 1)
    packed = _onednn.qconv_prepack(weight, scales, 1.0, 0, [1, 1], [0, 0], [1, 1], channels, None)
    return packed, scales, torch.zeros_like(scales, dtype=torch.int64)


def _pool_result(codes: Tensor, *settings: Any) -> Tensor:
    return F.max_pool2d(codes.float(), *settings).to(torch.uint8, memory_format=_layout(codes.dim()))


@_operator(_pool_result)
def int8_max_pool(
    codes: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    if not (codes.is_cpu and codes.dim() == 4 and codes.numel()):
        return _pool_result(codes, kernel, stride, padding, dilation, ceil_mode)
    pairs = ((list(sizes) * 2)[:2] for sizes in (kernel, stride or kernel, padding, dilation))
    codes = codes.contiguous(memory_format=torch.channels_last)
    return torch.ops.quantized.max_pool2d(codes, *pairs, ceil_mode).contiguous(memory_format=torch.channels_last)
