"""Blocks of 4 bits that need no zero point.

A block whose zero point is 7 is the mirror image of one whose zero point is 8. So where there are no others, the sign
of the scale can tell them apart. The file is then smaller, and the product for a single token faster.
"""

import dataclasses
import math

from torch import Tensor

from fxq.execution.figures import predicts_tokens
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.block_search import Fit, fit_blocks
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import DynamicQuantizer, WeightQuantizer

_BITS, _MIDDLE = 4, 8
_JUDGED_OUTPUTS = 32


def packed_weights(graph: Graph) -> set[WeightQuantizer]:
    """The weights that a language model multiplies on kernels for packed blocks."""
    layers = filter(_is_packed, all_layers(graph)) if predicts_tokens(graph) else ()
    return {layer.weight_quantizer for layer in layers if layer.weight_quantizer}


def _is_packed(layer: Layer) -> bool:
    source, weight = layer.input.quantizer, layer.weight_quantizer
    rounds_input = isinstance(source, DynamicQuantizer) and source.format.has_integer_blocks
    if not (weight and rounds_input and layer.op._choice.kernel):
        return False
    return weight.format.bits == _BITS and bool(weight.format.block) and not weight.format.symmetric


def suits_symmetric(blocks: Tensor, format: Format, importance: Tensor) -> bool:
    """Unless free zero points win more than their bits would win in the codes. The arguments are `fit_blocks`'s."""
    some = blocks[..., :: math.ceil(blocks.shape[2] / _JUDGED_OUTPUTS)]
    error, free_error = (fit(some, format, importance).error.sum() for fit in (fit_symmetric, fit_blocks))
    return bool(error <= free_error * 4 ** (_BITS / blocks.shape[1]))  # each bit for a weight quarters the error


def fit_symmetric(blocks: Tensor, format: Format, importance: Tensor) -> Fit:
    """As `fit_blocks`, with the two middle zero points alone."""
    scale, _, error = fit_blocks(blocks, dataclasses.replace(format, symmetric=True, signed_scale=True), importance)
    return Fit(scale.abs(), _MIDDLE - (scale < 0).to(scale.dtype), error)
