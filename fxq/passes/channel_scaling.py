"""Scaling the input channels of linear layers, where a norm or an earlier layer can take the factors up.

The columns of a weight share the scales of its rows or blocks, so uneven ones are evened out halfway. Where the input
is rounded as coarsely as the weight, by scales of its own for each token, its loud channels are too (Xiao et al.,
"SmoothQuant", ICML 2023). Before weights alone, that would cost more than it wins: GPTQ serves loud channels already.
"""

import functools

import torch
from torch import Tensor

from fxq._support.distributed import reduced
from fxq.execution.batches import Batch
from fxq.execution.executor import Observers
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, unquantized
from fxq.ir.views import Variable
from fxq.numerics.quantizers import DynamicQuantizer
from fxq.passes.channels import is_private
from fxq.passes.folding import writers_for_all_readers
from fxq.passes.protocol import Pass, Samples
from fxq.passes.transforms import ChannelTransform, apply_transform

_MOST_FACTOR = 16.0  # the runtime may hold the norms and the activations in float16


class ChannelScaling(Pass):
    name = "channel-scaling"
    _samples, _changes_floats = (8, 8), True

    def observers(self, graph: Graph) -> Observers:
        self._readers = _readers(graph)
        coarse = (source for source, layers in self._readers.items() if all(map(_has_coarse_input, layers)))
        self._loudness = {source: torch.zeros(source.shape[-1], device=graph.device) for source in coarse}
        return {source: functools.partial(self._observe, source) for source in self._loudness}

    def apply(self, graph: Graph, samples: Samples) -> bool:
        for source, layers in self._readers.items():
            columns = torch.stack([layer.weight.value.norm(dim=0) for layer in layers]).norm(dim=0)
            ratios = (reduced(self._loudness[source]) if source in self._loudness else 1) / columns
            typical = ratios.where(ratios.isfinite() & (ratios > 0), torch.nan).nanmedian()
            divisors = (ratios / typical).sqrt().nan_to_num(1.0, 1.0).clamp(1 / _MOST_FACTOR, _MOST_FACTOR)
            apply_transform(ChannelTransform(writers_for_all_readers(source), layers, divisors=divisors), {})
        return bool(self._readers)

    def _observe(self, source: Variable, values: Tensor, batch: Batch) -> None:
        """Not squares, which the first token would decide."""
        self._loudness[source] += batch.rows(values).abs().sum(0)


def _readers(graph: Graph) -> dict[Variable, list[Layer]]:
    """The tensors that can be scaled and that only quantized linear layers read, with no calibrated range."""
    found: dict[Variable, list[Layer]] = {}
    for layer in all_layers(graph):
        is_free = isinstance(layer.input.quantizer, DynamicQuantizer | None)
        if layer.kind == "linear" and layer.weight_quantizer and is_free and is_private(layer):
            found.setdefault(unquantized(layer.input), []).append(layer)

    def has_no_others(source: Variable, layers: list[Layer]) -> bool:
        users = {user for op in source.consumers for user in (op.children if op.quantizer else [op])}
        return not source.is_output and {op for op in users if op.type != "sym_size"} == {one.op for one in layers}

    return {s: layers for s, layers in found.items() if has_no_others(s, layers) and writers_for_all_readers(s)}


def _has_coarse_input(layer: Layer) -> bool:
    source, weight = layer.input.quantizer, layer.weight_quantizer
    if not (isinstance(source, DynamicQuantizer) and weight):
        return False
    return source.format.bits < 8 or (source.format.element.is_uniform and not source.format.block)
