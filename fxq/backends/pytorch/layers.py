"""Layers that hold their weights as integers. They are for inference: no gradient passes a kernel."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.backends.pytorch import operators
from fxq.backends.pytorch.onednn import HAS_ONEDNN
from fxq.backends.pytorch.packing import PackedWeight
from fxq.ir.layers import Layer
from fxq.modules.fixed_types import FixedTypes
from fxq.numerics.formats import Format, fit_grid
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

UNPACKED = "unpacked at each call"
# Around this, float32 has only whole numbers. Adding it rounds, half to even, and leaves the code in the lowest byte.
_WHOLE = 1.5 * 2**23


def fits_bytes(quantizer: object) -> bool:
    if not isinstance(quantizer, ActivationQuantizer):
        return False
    return quantizer.format.element.integer_bits <= 8 and quantizer.format.rounding == "half_even"


class Grid(FixedTypes):
    """That of an activation. Calling it gives the codes, as uint8. The floats change only if it `overwrites`."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, quantizer: ActivationQuantizer, *, overwrites: bool = False) -> None:
        super().__init__()
        self.highest, self.overwrites = quantizer.format.highest - quantizer.format.lowest, overwrites
        self.register_buffer("scale", quantizer.scale.clone())
        self.register_buffer("zero_point", quantizer.zero_point - quantizer.format.lowest)

    def forward(self, values: Tensor) -> Tensor:
        if values.dtype == torch.uint8:
            return values
        floats = values.detach().float()
        steps = floats.div_(self.scale) if self.overwrites else floats / self.scale
        return _encoded(steps, self.zero_point, self.highest)

    def decoded(self, codes: Tensor) -> Tensor:
        return codes.float().sub_(self.zero_point).mul_(self.scale)

    def limited(self, codes: Tensor) -> Tensor:
        """A kernel fills all 8 bits."""
        return codes if self.highest == 255 else codes.clamp(max=self.highest)


def _encoded(steps: Tensor, zero_point: Tensor, highest: int) -> Tensor:
    """Overwrites `steps`. It avoids the cast from floats to bytes, which PyTorch does not vectorize."""
    raised = steps.add_(_WHOLE).add_(zero_point)
    return raised.clamp_(_WHOLE, _WHOLE + highest).view(torch.int32).to(torch.uint8)


class Decode(nn.Module):
    def __init__(self, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        self.grid = Grid(quantizer)

    def forward(self, codes: Tensor) -> Tensor:
        return self.grid.decoded(codes)


class Holder(nn.Module):
    """Has a packed weight. One that an earlier layer `shares` with it stands only there in a `state_dict`."""

    def hold(self, weight: PackedWeight, *, shares: bool) -> None:
        self._packed = (weight,)
        if not shares:
            self.integers = weight

    @property
    def packed(self) -> PackedWeight:
        return self._packed[0]


class IntegerLayer(FixedTypes, Holder):
    """A convolution or a linear layer. It takes floats or, on a static grid, their codes.

    Attributes:
        input: what rounds its input, if anything does.
    """

    bias: Tensor | None
    input: Any

    def __init__(self, layer: Layer, weight: PackedWeight, *, shares: bool, rounds_input: bool) -> None:
        super().__init__()
        self.hold(weight, shares=shares)
        source, bias = layer.input.quantizer, layer.bias.value if layer.bias else None
        self.register_buffer("bias", (layer.bias_quantizer or torch.clone)(bias).detach() if bias is not None else None)
        # A quantizer with blocks only simulates what another runtime's kernel does by itself.
        is_rounded = (
            rounds_input and isinstance(source, ActivationQuantizer | DynamicQuantizer) and not source.format.block
        )
        self.input = Grid(source) if fits_bytes(source) else copy.deepcopy(source) if is_rounded else None  # type: ignore[arg-type]
        is_dynamic = isinstance(self.input, DynamicQuantizer) and self.input.format == Format(8)
        self.runs_on_int8 = weight.fits_int8_kernels and (isinstance(self.input, Grid) or is_dynamic)

    @property
    def weight(self) -> Tensor:
        return self.packed()

    @property
    def kernel(self) -> str:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return self.kernel

    def _codes(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With their scale and zero point."""
        if isinstance(rounding := self.input, Grid):
            return rounding.forward(values), rounding.scale, rounding.zero_point
        floats = values.detach().float()
        scale, zero_point = fit_grid(rounding.format, *F.pad(floats.flatten(), (0, 1)).aminmax())
        return _encoded(floats / scale, zero_point, 255), scale, zero_point

    def _rounded(self, values: Tensor) -> Tensor:
        if isinstance(self.input, Grid):
            return self.input.decoded(self.input(values))
        return values.detach() if self.input is None else self.input(values.detach().float())

    def _scales(self) -> Tensor:
        scales, channels = self.packed.scale.flatten(), self.packed.shape[0]
        return scales if scales.shape[0] == channels else scales.repeat(channels)


class IntegerLinear(IntegerLayer):
    @property
    def in_features(self) -> int:
        return self.packed.shape[1]

    @property
    def out_features(self) -> int:
        return self.packed.shape[0]

    @property
    def kernel(self) -> str:
        weight, is_cuda = self.packed, self.packed.codes.is_cuda
        if weight.format.bits <= 4 and operators.has_4_bit_kernel(weight.shape, weight.format.block or 0):
            return "int4 product"
        if is_cuda:
            return "int8 product" if self.runs_on_int8 and not any(size % 8 for size in weight.shape) else UNPACKED
        is_int8 = self.runs_on_int8 or (weight.fits_int8_kernels and weight.codes.dtype == torch.int8)
        return "int8 product" if is_int8 and HAS_ONEDNN else UNPACKED

    def forward(self, values: Tensor) -> Tensor:
        weight = self.packed
        if self.runs_on_int8:
            codes, scale, zero_point = self._codes(values)
            result = operators.int8_linear(codes, weight.codes, self._scales(), self.bias, scale, zero_point)
        else:
            stored = weight.codes, weight.scale, weight.zero_point, weight.format.block or 0
            result = operators.packed_linear(self._rounded(values), *stored)
            result = result if self.bias is None else result + self.bias
        return result.to(values.dtype) if values.is_floating_point() else result


class IntegerConvolution(IntegerLayer):
    """With an `output` grid it gives codes."""

    def __init__(self, layer: Layer, weight: PackedWeight, *, shares: bool, rounds_input: bool) -> None:
        super().__init__(layer, weight, shares=shares, rounds_input=rounds_input)
        _, self.stride, self.padding, self.dilation = map(list, zip(*layer.windows, strict=True))
        self.groups, self.relu = layer.groups, False
        self.output: Grid | None = None

    @property
    def kernel(self) -> str:
        is_int8 = self.runs_on_int8 and HAS_ONEDNN and self.packed.codes.is_cpu
        return "int8 convolution" if is_int8 else UNPACKED

    def forward(self, values: Tensor) -> Tensor:
        weight, settings, output = self.packed, (self.stride, self.padding, self.dilation), self.output
        if values.dim() < len(weight.shape):
            return self.forward(values[None])[0]
        if self.runs_on_int8:
            codes, scale, zero_point = self._codes(values)
            operands = codes, weight.codes, weight.shape, self._scales(), self.bias, scale, zero_point
            ends: tuple[Any, Any] = (None, None) if output is None else (output.scale, output.zero_point)
            result = operators.int8_convolution(*operands, *settings, self.groups, *ends, self.relu)
        else:
            filters = weight()
            spare = [0] * len(self.stride)
            result = torch.convolution(
                self._rounded(values).float(), filters, self.bias, *settings, False, spare, self.groups
            )
        return output.limited(result) if output else result.to(values.dtype) if values.is_floating_point() else result


class IntegerTable(Holder):
    def __init__(self, weight: PackedWeight, *, shares: bool) -> None:
        super().__init__()
        self.hold(weight, shares=shares)

    def forward(self, indices: Tensor | None = None) -> Tensor:
        return self.packed() if indices is None else self.packed.rows(indices)


class Unpack(Holder):
    """For an operator that has no integer kernel."""

    kernel = UNPACKED

    def __init__(self, weight: PackedWeight, *, shares: bool) -> None:
        super().__init__()
        self.hold(weight, shares=shares)

    def forward(self) -> Tensor:
        return self.packed()


class IntegerAdd(nn.Module):
    def __init__(self, quantizers: list[ActivationQuantizer], *, relu: bool) -> None:
        super().__init__()
        self.grids: Any = nn.ModuleList(map(Grid, quantizers))
        self.relu = relu

    def forward(self, codes: Tensor, others: Tensor) -> Tensor:
        scales, zeros = [own.scale for own in self.grids], [own.zero_point for own in self.grids]
        codes, others = torch.broadcast_tensors(codes, others)
        return self.grids[2].limited(operators.int8_add(codes, others, scales, zeros, self.relu))


class Packer:
    """Packs each of a graph's weights once. A table that is tied to a layer is one with it, if their codes agree.

    Args:
        ties: the names of the operations for which they do, if that is known.
    """

    def __init__(self, ties: list[str] | None = None) -> None:
        self._is_told, self.ties = ties is not None, list(ties or ())
        self._known: dict[object, PackedWeight] = {}

    def __call__(self, layer: Layer) -> tuple[PackedWeight, bool]:
        """With whether it was given before."""
        quantizer = layer.weight_quantizer
        assert quantizer is not None
        if quantizer in self._known:
            return self._known[quantizer], True
        packed = PackedWeight(quantizer, layer.weight.value)
        first = self._known.setdefault(layer.weight, packed)
        if (
            not self._is_told
            and first is not packed
            and first.scale.shape == packed.scale.shape
            and first.equals(packed)
        ):
            self.ties.append(layer.op.name)
        self._known[quantizer] = first if layer.op.name in self.ties else packed
        return self._known[quantizer], self._known[quantizer] is not packed


def integer_layer(layer: Layer, pack: Packer, *, rounds_input: bool) -> IntegerLayer | None:
    """None for what is not a plain convolution or linear layer."""
    if layer.kind not in ("conv", "linear") or (
        layer.bias and not (layer.bias.is_constant and layer.bias.shape == (layer.channels,))
    ):
        return None
    if layer.kind == "conv" and isinstance(layer.op["padding"], str):
        return None
    if len(layer.op.inputs) > 2 + bool(layer.bias):  # its padding is computed
        return None
    weight, shares = pack(layer)
    return (IntegerLinear if layer.kind == "linear" else IntegerConvolution)(
        layer, weight, shares=shares, rounds_input=rounds_input
    )
