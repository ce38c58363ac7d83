"""Layers that hold their weights as integers. They are for inference: no gradient passes a kernel."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.backends.pytorch import operators
from fxq.backends.pytorch.kernels import KERNELS, Int8Kernel, fits_bytes, match_kernels
from fxq.backends.pytorch.onednn import HAS_ONEDNN
from fxq.backends.pytorch.packing import PackedWeight
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.views import Variable
from fxq.modules.fixed_types import FixedTypes
from fxq.modules.replacing import input_quantizer
from fxq.numerics.formats import scale_and_zero_point
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.planning.kernels import Kernel

UNPACKED = "unpacked at each call"
_BY_NAME: dict[str | None, Kernel] = {kernel.name: kernel for kernel in KERNELS}


def gives_codes(quantizer: object) -> TypeGuard[ActivationQuantizer]:
    return isinstance(quantizer, ActivationQuantizer) and fits_bytes(quantizer.format)


class Quantize(FixedTypes):
    """From an activation to its codes, as uint8. The floats change only if it `overwrites`."""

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
        return operators.encoded(steps, self.zero_point, self.highest)

    def decoded(self, codes: Tensor) -> Tensor:
        return codes.float().sub_(self.zero_point).mul_(self.scale)

    def limited(self, codes: Tensor) -> Tensor:
        """A kernel fills all 8 bits."""
        return codes if self.highest == 255 else codes.clamp(max=self.highest)


class Dequantize(nn.Module):
    def __init__(self, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        self.grid = Quantize(quantizer)

    def forward(self, codes: Tensor) -> Tensor:
        return self.grid.decoded(codes)


class WeightHolder(FixedTypes):
    """Calling it gives the float weight or, with indices, those rows of it.

    Attributes:
        packed: no submodule, since several layers may share it. The first also has it as the submodule `integers`.
    """

    packed: PackedWeight

    def __init__(self, layer: Layer, weight: PackedWeight) -> None:
        super().__init__()
        vars(self).update(packed=weight, is_table=layer.kind == "embedding")

    @property
    def kernel(self) -> str | None:
        return None if self.is_table else UNPACKED

    def forward(self, indices: Tensor | None = None) -> Tensor:
        return self.packed() if indices is None else self.packed.rows(indices)

    def extra_repr(self) -> str:
        return self.kernel or ""


class IntegerLayer(WeightHolder):
    """A convolution or a linear layer. It takes floats or, if their scale is calibrated, their codes.

    Attributes:
        input: what rounds its input, if anything does.
    """

    bias: Tensor | None
    input: Any

    def __init__(self, layer: Layer, weight: PackedWeight, *, runs_on_int8: bool) -> None:
        super().__init__(layer, weight)
        source, bias = input_quantizer(layer), layer.bias.value if layer.bias else None
        self.register_buffer("bias", (layer.bias_quantizer or torch.clone)(bias).detach() if bias is not None else None)
        self.input, self.runs_on_int8 = Quantize(source) if gives_codes(source) else copy.deepcopy(source), runs_on_int8

    @property
    def weight(self) -> Tensor:
        return self.packed()

    def _codes(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With their scale and zero point."""
        if isinstance(rounding := self.input, Quantize):
            return rounding.forward(values), rounding.scale, rounding.zero_point
        floats = values.detach().float()
        scale, zero_point = scale_and_zero_point(rounding.format, *F.pad(floats.flatten(), (0, 1)).aminmax())
        return operators.encoded(floats / scale, zero_point), scale, zero_point

    def _rounded(self, values: Tensor) -> Tensor:
        if isinstance(self.input, Quantize):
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
        weight, block = self.packed, self.packed.format.block or 0
        if weight.format.element.integer_bits <= 4 and operators.has_4_bit_kernel(weight.shape, block):
            return "int4 product"
        if weight.codes.is_cuda:
            return "int8 product" if self.runs_on_int8 and not any(size % 8 for size in weight.shape) else UNPACKED
        is_int8 = self.runs_on_int8 or operators.is_plain_int8(weight.codes, weight.zero_point, block)
        return "int8 product" if is_int8 and HAS_ONEDNN else UNPACKED

    def forward(self, values: Tensor) -> Tensor:  # type: ignore[override]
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
    """With an `output` quantizer it gives codes."""

    def __init__(self, layer: Layer, weight: PackedWeight, *, runs_on_int8: bool) -> None:
        super().__init__(layer, weight, runs_on_int8=runs_on_int8)
        _, self.stride, self.padding, self.dilation = map(list, zip(*layer.windows, strict=True))
        self.groups, self.relu = layer.groups, False
        self.output: Quantize | None = None

    @property
    def kernel(self) -> str:
        is_int8 = self.runs_on_int8 and HAS_ONEDNN and self.packed.codes.is_cpu
        return "int8 convolution" if is_int8 else UNPACKED

    def forward(self, values: Tensor) -> Tensor:  # type: ignore[override]
        weight, settings, output = self.packed, (self.stride, self.padding, self.dilation), self.output
        if values.dim() < len(weight.shape):
            return self.forward(values[None])[0]
        if self.runs_on_int8:
            codes, scale, zero_point = self._codes(values)
            operands = codes, weight.codes, weight.shape, self._scales(), self.bias, scale, zero_point
            ends: tuple[Any, Any] = (None, None) if output is None else (output.scale, output.zero_point)
            result = operators.int8_convolution(*operands, *settings, self.groups, *ends, self.relu)
        else:
            floats, spare = self._rounded(values).float(), [0] * len(self.stride)
            result = torch.convolution(floats, weight(), self.bias, *settings, False, spare, self.groups)
        return output.limited(result) if output else result.to(values.dtype) if values.is_floating_point() else result


class IntegerAdd(nn.Module):
    def __init__(self, variables: list[Any], *, relu: bool) -> None:
        """`variables` are its two inputs and its quantized result."""
        super().__init__()
        self.grids: Any = nn.ModuleList(Quantize(variable.quantizer) for variable in variables)
        self.relu = relu

    def forward(self, codes: Tensor, others: Tensor) -> Tensor:
        scales, zeros = [grid.scale for grid in self.grids], [grid.zero_point for grid in self.grids]
        codes, others = torch.broadcast_tensors(codes, others)
        return self.grids[2].limited(operators.int8_add(codes, others, scales, zeros, self.relu))


class Source(NamedTuple):
    """A weight is these `rows` of what `read` gives."""

    read: Callable[[], Tensor]
    rows: slice = slice(None)


class IntegerLayers:
    """Makes the modules for the kernels that match a graph, and packs each weight once.

    Attributes:
        ties: the operations whose codes are those of an earlier layer with the same float weight, as for a tied table.
        floats: reads each variable that the converted graph stores as it is.
        joined: where the weights went that became one with others.
    """

    def __init__(self, graph: Graph, ties: list[str] | None = None) -> None:
        self.plan, self.ties, self._finds_ties = match_kernels(graph), list(ties or ()), ties is None
        self._packed: dict[object, PackedWeight] = {}
        self._held: set[PackedWeight] = set()
        self.floats: dict[Variable, Callable[[], Tensor]] = {}
        self.joined: dict[PackedWeight, Source] = {}

    def source_of(self, weight: Variable) -> Source:
        if (packed := self._packed.get(weight)) is None:
            return Source(self.floats[weight])
        return self.joined.get(packed) or Source(packed)

    def layer(self, layer: Layer) -> Any:
        if (kernel := _BY_NAME.get(self.plan[layer.op.name].kernel)) is None:
            return None
        if layer.kind == "embedding":
            return self.weight(layer)
        cls = IntegerLinear if layer.kind == "linear" else IntegerConvolution
        return self._holding(cls(layer, self._pack(layer), runs_on_int8=isinstance(kernel, Int8Kernel)))

    def weight(self, layer: Layer) -> nn.Module:
        return self._holding(WeightHolder(layer, self._pack(layer)))

    def _holding(self, module: WeightHolder) -> nn.Module:
        if module.packed not in self._held:
            self._held.add(module.packed)
            module.integers = module.packed
        return module

    def _pack(self, layer: Layer) -> PackedWeight:
        quantizer = layer.weight_quantizer
        assert quantizer is not None
        if quantizer not in self._packed:
            packed = PackedWeight(quantizer, layer.weight.value)
            first = self._packed.setdefault(layer.weight, packed)
            if self._finds_ties and first is not packed and first.equals(packed):
                self.ties.append(layer.op.name)
            self._packed[quantizer] = first if layer.op.name in self.ties else packed
        return self._packed[quantizer]
