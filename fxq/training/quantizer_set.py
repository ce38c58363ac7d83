"""A trainable trainable for each quantizer of a calibrated graph."""

from collections.abc import Iterator

from torch import nn

from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers, inserted_before
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.planning.ownership import input_sites
from fxq.training.quantizers import (
    TrainableActivation,
    TrainableBias,
    TrainableDynamic,
    TrainableQuantizer,
    TrainableWeight,
)

VECTOR_NAMES = {"sub": "centre", "mul": "smoothing"}  # of a smoothing step's, on the trainable after it


def quantizer_name(owner: str, role: str) -> str:
    """Before it is numbered."""
    return storage.free_path(nn.Module(), f"{owner}_{role}".replace(".", "_").lstrip("_"))


class QuantizerSet:
    """They start with the scales, rounding and smoothing that refinement found.

    Attributes:
        of: by the quantizer that each starts as.
        owners: for each trainable, the paths of the user's modules that it belongs to.
    """

    def __init__(self, graph: Graph) -> None:
        self.of: dict[object, TrainableQuantizer] = {}
        self.owners: dict[TrainableQuantizer, list[str]] = {}
        readers: dict[nn.Module | None, list[str]] = {}
        for layer in all_layers(graph):
            readers.setdefault(layer.input.quantizer, []).append(layer.op.module)
        for site in input_sites(graph):
            quantizer, producer = site._operator, site.inputs[0].producer
            make = TrainableActivation if isinstance(quantizer, ActivationQuantizer) else TrainableDynamic
            self._adopt(quantizer, make(quantizer), readers.get(quantizer) or ([producer.module] if producer else []))
            for type, step in inserted_before(site).items():
                self.of[quantizer].register_buffer(VECTOR_NAMES[type], step["other"].value.clone())
        for layer in all_layers(graph):
            if weight := layer.weight_quantizer:
                self._adopt(weight, TrainableWeight(weight, layer.weight.value), [layer.op.module])
                if bias := layer.bias_quantizer:
                    sources = bias.sources and self.of[bias.sources[0]], self.of[weight]
                    self._adopt(bias, TrainableBias(bias, sources), [layer.op.module])  # type: ignore[arg-type]

    def named(self) -> Iterator[tuple[str, TrainableQuantizer]]:
        for trainable, owners in self.owners.items():
            role = {TrainableWeight: "weight", TrainableBias: "bias"}.get(type(trainable), "activation")
            yield quantizer_name(next(iter(owners), ""), role), trainable

    def _adopt(self, quantizer: nn.Module, trainable: TrainableQuantizer, owners: list[str]) -> None:
        self.owners.setdefault(self.of.setdefault(quantizer, trainable), []).extend(owners)
