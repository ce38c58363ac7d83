"""From a quantized graph and its skeleton to the model's own tensors, by their names."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import loaded
from fxq.capture.skeleton import Skeleton, is_plain_layer
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.modules.replacing import MisfitError
from fxq.modules.tying import first_paths
from fxq.numerics.quantizers import WeightQuantizer


@dataclass(frozen=True)
class ModelTensor:
    """A large model's stays in its file until a method reads it. Results are on the CPU.

    Attributes:
        layer: the linear layer or table whose weight it is, if any.
    """

    _source: Tensor
    layer: Layer | None = None

    @property
    def shape(self) -> torch.Size:
        return self._source.shape

    @property
    def quantizer(self) -> WeightQuantizer | None:
        return self.layer.weight_quantizer if self.layer else None

    def values(self) -> Tensor:
        """Those that the simulation computes with."""
        source = self._source.detach()
        return (self.quantizer._dequantized(source) if self.quantizer else loaded(source)).cpu()

    def codes(self) -> Tensor:
        """Of a quantized one, held as floats."""
        assert self.quantizer is not None
        return self.quantizer.codes(self._source.detach()).cpu()


class Checkpoint:
    """What the model's own code needs to compute what a quantized graph does.

    Attributes:
        model: the transformers model, on the meta device. The experts of a mixture are apart, each a linear layer.
        tensors: for each name in its `state_dict`, but for those in `tied`.
        tied: for a later name of a tensor, such as a tied head's, the first.

    Raises:
        MisfitError: if the graph has been changed in a way that those tensors cannot hold.
    """

    def __init__(self, graph: Graph, skeleton: Skeleton) -> None:
        if inserted := next((op for op in graph.operations.values() if op._inserted), None):
            raise MisfitError(f"a pass has put an operation beside {inserted.module}")
        self.model: Any = skeleton.hollow_model()
        state, of_layers = self.model.state_dict(keep_vars=True), self._of_layers(graph, skeleton)
        self.tied = {name: first for name, first in first_paths(state).items() if name != first}
        for name, first in self.tied.items():
            if name in of_layers and not _are_one(of_layers.setdefault(first, of_layers[name]), of_layers[name]):
                raise MisfitError(f"{name} is no longer tied to {first}")
        self.tensors: dict[str, ModelTensor] = {}
        for name in (name for name in state if name not in self.tied):
            if name in of_layers:
                self.tensors[name] = of_layers[name]
            elif (value := skeleton.tensor(graph, name)) is not None:
                self.tensors[name] = ModelTensor(value)
            if name not in self.tensors or self.tensors[name].shape != state[name].shape:
                raise MisfitError(f"the graph does not hold {name} in its own shape")

    def _of_layers(self, graph: Graph, skeleton: Skeleton) -> dict[str, ModelTensor]:
        """Found by their modules, since the graph may have given them other names."""
        tensors: dict[str, ModelTensor] = {}
        for layer in all_layers(graph):
            module = self.model.get_submodule(path := layer.op.module)
            if not (stands_for_module(layer) and (isinstance(module, nn.Embedding) or is_plain_layer(module))):
                if layer.weight_quantizer:
                    raise MisfitError(f"{layer.name} is quantized, and is no plain linear layer or table")
                continue
            if f"gain/{layer.op.name}" in skeleton.tensors or (layer.bias and module.bias is None):
                raise MisfitError(f"a constant is folded into {path}")
            tensors[f"{path}.weight"] = ModelTensor(layer.weight.value, layer)
            if layer.bias:
                correction = layer.bias_quantizer.correction if layer.bias_quantizer else 0
                tensors[f"{path}.bias"] = ModelTensor(layer.bias.value + correction)
        return tensors


def stands_for_module(layer: Layer) -> bool:
    """Whether it is the product of an `nn.Linear`, or the lookup of an `nn.Embedding`."""
    cls = {"linear": nn.Linear, "embedding": nn.Embedding}.get(layer.kind)
    types = layer.op.graph._module_types.get(layer.op.module, ())
    return cls is not None and f"{cls.__module__}.{cls.__name__}" in types and not layer.is_decomposed


def _are_one(first: ModelTensor, second: ModelTensor) -> bool:
    formats = {tensor.quantizer and tensor.quantizer.format for tensor in (first, second)}
    return first._source is second._source and len(formats) == 1
