"""How compressed-tensors stores a quantized layer, and how its configuration describes that."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.memory import slices_at_once
from fxq.checkpoints.tensors import ModelTensor
from fxq.ir.layers import Layer
from fxq.numerics.elements import two_to_a_byte
from fxq.numerics.formats import MXFP4, NVFP4, Format, allowed_scale
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.planning.kernels import Operands
from fxq.planning.sizes import Sizes
from fxq.planning.work import size

_ENTRY_BYTES = 150  # of a tensor in a file's header


class PackedSizes(Sizes):
    def weight(self, layer: Layer, format: Format) -> float:
        scales = size(layer.weight) / (format.block or layer.weight.shape[1])
        for_each_scale = format.scale_type.dtype.itemsize + (0 if format.symmetric else format.bits / 8)
        return size(layer.weight) * format.bits / 8 + scales * for_each_scale + 3 * _ENTRY_BYTES


SIZES = PackedSizes(operation=0, quantizer=0, parameter=_ENTRY_BYTES, float_weight=2)


def storage_format(operands: Operands) -> str:
    if operands.weights in (NVFP4, MXFP4):
        return f"{'nvfp4' if operands.weights == NVFP4 else 'mxfp4'}-pack-quantized"
    if operands.activations is None:
        return "pack-quantized"
    return "float-quantized" if operands.weights.exponent_bits else "int-quantized"


def described(operands: Operands) -> dict[str, Any]:
    """As one of the `config_groups`, less its targets."""
    weights, activations, dynamic = operands
    inputs = activations and _described(activations) | {"dynamic": "local" if activations.tensor_scale else dynamic}
    return {"format": storage_format(operands), "weights": _described(weights), "input_activations": inputs}


def _described(format: Format) -> dict[str, Any]:
    strategy = "tensor_group" if format.tensor_scale else "group" if format.block else format.granularity
    scale_dtype = {NVFP4: "torch.float8_e4m3fn", MXFP4: "torch.uint8"}.get(format)
    return {
        "num_bits": format.bits,
        "type": "float" if format.exponent_bits else "int",
        "symmetric": format.symmetric,
        "strategy": strategy,
        "group_size": format.block,
        "dynamic": False,
    } | ({"scale_dtype": scale_dtype} if scale_dtype else {})


def packed(weight: ModelTensor, rows: slice, operands: Operands, tensor_scale: Tensor | None) -> dict[str, Tensor]:
    """A module's tensors, for those rows of a weight. `tensor_scale` is that of all the layers that are fused."""
    assert weight.layer and weight.quantizer
    format, codes, scale = operands.weights, weight.codes()[rows], weight.quantizer.scale[rows].cpu()
    tensors: dict[str, Tensor] = {}
    if format in (NVFP4, MXFP4):
        if tensor_scale is not None:
            scale = allowed_scale(format, scale, tensor_scale) / tensor_scale
            tensors["weight_global_scale"] = 1 / tensor_scale.view(1)
        scale = scale.to(format.scale_type.dtype)
        tensors["weight_scale"] = scale.view(torch.uint8) if format == MXFP4 else scale
        tensors["weight_packed"] = two_to_a_byte(format.element.bit_patterns(codes)).byte()
    elif operands.activations:
        tensors = {"weight": format.element.pack(codes, scale)[0], "weight_scale": scale}
    else:
        tensors["weight_packed"] = _in_words(codes, format)
        tensors |= {"weight_scale": scale.to(format.scale_type.dtype), "weight_shape": torch.tensor(codes.shape)}
        if not format.symmetric:
            tensors["weight_zero_point"] = _in_words(weight.quantizer.zero_point[rows].cpu().T, format).T
    if isinstance(source := weight.layer.input.quantizer, ActivationQuantizer):
        of_input = source.scale.to("cpu", copy=True).view(1)
        tensors |= {"input_global_scale": 1 / of_input} if format.tensor_scale else {"input_scale": of_input}
    return tensors


def _in_words(codes: Tensor, format: Format) -> Tensor:
    """Each row in int32s, counted from the lowest code, with the first in the lowest bits."""
    patterns = format.element.bit_patterns(codes).byte()
    patterns = F.pad(patterns, (0, -patterns.shape[1] % (32 // format.bits)))
    in_bytes = two_to_a_byte(patterns) if format.bits == 4 else patterns
    return in_bytes.flatten().view(torch.int32).view(len(codes), -1)


def in_16_bits(matrix: Tensor) -> Tensor:
    """In bfloat16 if that is exact, or if float16 lacks the range. A loader casts to the type that it runs in."""
    if all(part.equal(part.bfloat16().to(part.dtype)) for part in matrix.split(slices_at_once(matrix))):
        return matrix.bfloat16()
    return fine if (fine := matrix.half()).isfinite().all() else matrix.bfloat16()
