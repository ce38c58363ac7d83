"""Blocks of 4 bits that need no zero point.

A block whose zero point is 7 is the mirror image of one whose zero point is 8. So where there are no others, the sign
of the scale can tell them apart. The file is then smaller, and the product for a single token faster.
"""

import torch
from torch import Tensor

from fxq.calibration.ranges import shrunk_range
from fxq.execution.figures import predicts_tokens
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.quantizers import DynamicQuantizer, WeightQuantizer

_BITS, _MIDDLE = 4, 8


def packed_weights(graph: Graph) -> set[WeightQuantizer]:
    """The weights that a language model multiplies on kernels for packed blocks."""
    layers = filter(_is_packed, all_layers(graph)) if predicts_tokens(graph) else ()
    return {layer.weight_quantizer for layer in layers if layer.weight_quantizer}


def _is_packed(layer: Layer) -> bool:
    source, weight = layer.input.quantizer, layer.weight_quantizer
    if not (weight and isinstance(source, DynamicQuantizer) and source.format.block and layer.op._choice.kernel):
        return False
    return weight.format.bits == _BITS and bool(weight.format.block) and not weight.format.symmetric


def fit_symmetric(quantizer: WeightQuantizer, blocks: Tensor, importance: Tensor) -> bool:
    """Fit the grid, and return true, unless free zero points win more than their bits would win in the codes."""
    format, low, high = quantizer.format, blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    zero_point = _MIDDLE - (high > -low).float()  # the longer side gets the eighth step
    step = torch.maximum(-low / zero_point, high / (format.highest - zero_point))
    *ends, error = shrunk_range(blocks, format, -zero_point * step, (format.highest - zero_point) * step, importance)
    *_, free_error = shrunk_range(blocks, format, low, high, importance)
    if error.sum() > free_error.sum() * 4 ** (_BITS / blocks.shape[1]):  # each bit for a weight quarters the error
        return False
    quantizer.set_range(*ends)
    quantizer.zero_point = zero_point.view_as(quantizer.zero_point)  # also for a block of zeros
    return True
