"""The kernels of ONNX Runtime that a target's fields cannot describe."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxq.ir.layers import Layer
from fxq.numerics.elements import two_to_a_byte
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import in_blocks
from fxq.onnx.kernels import StoringKernel, Writer
from fxq.planning.kernels import Kernel, Match, Operands, Situation

_ROWS_FOR_AN_INPUT_IN_A_HEAD = 20


class MatMulNBits(StoringKernel):
    """Unsigned weights in blocks, with 4-bit codes two to a byte. It rounds each block of its input to int8."""

    def _rounded_input(self, layer: Layer, weights: Format) -> Format | None:
        rows, inputs = layer.weight.shape[0], layer.weight.shape[-1]
        # The runtime reads a scale and a sum for each block. For a vocabulary, that is a good part of a token's time.
        block = weights.block or (64 if rows >= _ROWS_FOR_AN_INPUT_IN_A_HEAD * inputs and not inputs % 64 else 32)
        fits = layer.kind == "linear" and self._takes(weights) and block in (16, 32, 64, 128, 256)
        return Format(8, symmetric=True, granularity=block) if fits else None

    def _declines(self, operands: Operands) -> str | None:
        return None if operands.activations and operands.activations.block else "it is for weights alone"

    def write_product(self, writer: Writer, layer: Layer, values: Any) -> Any:
        """Named outright, since the runtime would not find this kernel for a weight that is shared or tied."""
        quantizer, name, (rows, inputs), block = (
            layer.weight_quantizer,
            layer.weight.name,
            layer.weight.shape,
            _block(layer),
        )
        assert quantizer is not None
        format, grid_shape = quantizer.format, (rows, math.ceil(inputs / block))
        codes = _store_codes(writer, layer, block)
        # Stored for each block: unoptimized, the kernel gives wrong numbers for scales that a node computes.
        grid = [writer._store("scale", quantizer.scale.expand(grid_shape), name=name)]
        if not format.symmetric:
            grid.append(
                writer._store("zero_point", _packed(quantizer.zero_point.expand(grid_shape), format), "UINT8", name)
            )
        writer._annotate(codes, *grid)
        attrs: dict[str, Any] = {"K": inputs, "N": rows, "bits": _stored_bits(format), "block_size": block}
        # Level 4 rounds the input to int8, as simulated.
        return writer.node("MatMulNBits", values, codes, *grid, domain="com.microsoft", **attrs, accuracy_level=4)

    def write_codes(self, writer: Writer, table: Layer, reader: Layer) -> Any:
        (rows, inputs), block = table.weight.shape, _block(reader)
        sizes = ([rows, -1], [0, 0], [rows, inputs])
        shape, start, end = (writer._store("sizes", torch.tensor(row), "INT64") for row in sizes)
        padded = writer.node("Reshape", _store_codes(writer, table, block), shape)
        return writer.node("Slice", padded, start, end) if inputs % block else padded


def _block(layer: Layer) -> int:
    return layer.input.quantizer.format.block  # type: ignore[union-attr,return-value]


def _stored_bits(format: Format) -> int:
    return 4 if format.bits <= 4 else 8


def _store_codes(writer: Writer, layer: Layer, block: int) -> Any:
    quantizer = layer.weight_quantizer
    assert quantizer is not None
    blocks = _packed(in_blocks(quantizer.codes(layer.weight.value, torch.int16), block), quantizer.format)
    return writer._store("codes", blocks, "UINT8", layer.weight.name)


def _packed(codes: Tensor, format: Format) -> Tensor:
    """Unsigned bytes along the last axis."""
    unsigned = codes + 2 ** (_stored_bits(format) - 1) if format.symmetric else codes
    return unsigned if _stored_bits(format) == 8 else two_to_a_byte(unsigned)


@dataclass(frozen=True, eq=False)
class PatchProduct(StoringKernel):
    """A convolution whose windows tile its input, as a matrix product, whose integer kernel writes floats.

    One scale fits a patch embedding badly: most patches are faint, and a norm then amplifies their noise.
    """

    convolution: Kernel = field(kw_only=True)
    unfolds = True

    def _refusal(self, match: Match, situation: Situation) -> str | None:
        if not match.layers[0].cuts_patches or situation.wants_integers(match):
            return "its windows overlap, or its output is quantized"
        return self.convolution._refusal(match, situation)
