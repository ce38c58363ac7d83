"""Copying the quantizers of a calibrated graph, edge by edge, into other captures of the same model.

Placing them afresh would not do: dropout and auxiliary heads change what placement sees, but not what is deployed.
"""

from collections import Counter
from collections.abc import Hashable

import torch
from torch import nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layers_of
from fxq.ir.views import Operation, Variable, locate
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.training.quantizers import TrainableActivation, TrainableBias, TrainableDynamic, TrainableWeight

_DROPOUTS = ("dropout", "feature_dropout")


class Donor:
    """A calibrated graph, with a trainable twin for each of its quantizers.

    Attributes:
        twins: by the quantizer that each starts as.
        owners: for each twin, the paths of the user's modules that it belongs to.
        smoothings: each constant of a capture that holds smoothing factors, with the twin whose input they multiply.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._keys = graph, _keys(graph)
        self.twins: dict[nn.Module, nn.Module] = {}
        self.owners: dict[nn.Module, list[str]] = {}
        self.smoothings: list[tuple[Variable, nn.Module]] = []
        readers: dict[nn.Module | None, list[str]] = {}
        for layer in all_layers(graph):
            readers.setdefault(layer.input.quantizer, []).append(layer.op.module)
        for site in self._sites():
            quantizer, producer = site.quantizer, site.inputs[0].producer
            make = TrainableActivation if isinstance(quantizer, ActivationQuantizer) else TrainableDynamic
            owners = readers.get(quantizer) or ([producer.module] if producer else [])
            self._adopt(quantizer, make(quantizer), owners)  # type: ignore[arg-type]
        for layer in self._layers():
            weight = layer.weight_quantizer
            assert weight is not None
            self._adopt(weight, TrainableWeight(weight, layer.weight.value), [layer.op.module])
            if bias := layer.bias_quantizer:
                sources = bias.sources and self.twins[bias.sources[0]], self.twins[weight]
                self._adopt(bias, TrainableBias(bias, sources), [layer.op.module])  # type: ignore[arg-type]

    def give_to(self, graph: Graph) -> list[str]:
        """Insert the twins into a capture whose folds are symbolic. Returns where that could not be done."""
        theirs = {key: op for op, key in _keys(graph).items()}
        found = {op: theirs[key] for op, key in self._keys.items() if key in theirs}
        missed = []
        for layer in self._layers():
            if not (layer.op in found and self._give_layer(layer, found[layer.op])):
                missed.append(locate(layer.op))
                found.pop(layer.op, None)
        for site in self._sites():
            self._give_site(site, graph, found)
        return missed

    def _adopt(self, quantizer: nn.Module, twin: nn.Module, owners: list[str]) -> None:
        self.owners.setdefault(self.twins.setdefault(quantizer, twin), []).extend(owners)

    def _sites(self) -> list[Operation]:
        operations = self._graph.operations.values()
        return [op for op in operations if isinstance(op.quantizer, ActivationQuantizer | DynamicQuantizer)]

    def _layers(self) -> list[Layer]:
        return [layer for layer in all_layers(self._graph) if layer.weight_quantizer]

    def _give_layer(self, layer: Layer, op: Operation) -> bool:
        other = next((other for other in layers_of(op) if other.weight_port == layer.weight_port), None)
        if other is None or other.weight.shape != layer.weight.shape:
            return False
        weight, smoothing = other.weight, _smoothing(layer.input.producer)
        if smoothing:
            weight = self._smoothed("div", weight, smoothing)
        # It differs where something stands between the layer and its BatchNorm in this mode alone.
        if not torch.allclose(weight.value, layer.weight.value, rtol=1e-4, atol=1e-8):
            op.graph._erase_unused([weight._node])
            return False
        op.set_input(layer.weight_port, op.graph._quantize(weight, self.twins[layer.weight_quantizer]))  # type: ignore[index,arg-type]
        if layer.bias_quantizer and other.bias:
            op.set_input("bias", op.graph._quantize(other.bias, self.twins[layer.bias_quantizer], weight))  # type: ignore[arg-type]
        return True

    def _give_site(self, site: Operation, graph: Graph, found: dict[Operation, Operation]) -> None:
        twin, smoothing = self.twins[site.quantizer], _smoothing(site)  # type: ignore[index]
        if (
            not smoothing
            and site.inputs[0].sole_consumer
            and (source := self._counterpart(site.inputs[0], graph, found))
        ):
            graph.replace(source, graph._quantize(source, twin))  # type: ignore[arg-type]
            return
        quantized: dict[Variable, Variable] = {}
        for reader, port in site.output.uses:
            if (op := found.get(reader)) is None or port >= len(op.inputs):
                continue
            # Dropout stretches what it keeps beyond the calibrated range, so the quantizer goes before it.
            while (before := op.inputs[port].producer) and before.type in _DROPOUTS and before.output.sole_consumer:
                op, port = before, 0
            if (source := op.inputs[port]) not in quantized:
                smoothed = self._smoothed("mul", source, smoothing) if smoothing else source
                quantized[source] = graph._quantize(smoothed, twin)  # type: ignore[arg-type]
            op.set_input(port, quantized[source])

    def _smoothed(self, type: str, variable: Variable, smoothing: Operation) -> Variable:
        op = variable.graph.add_operation(type, [variable, smoothing["other"].value], name=f"smooth_{type}")
        op._node.meta["smooths"] = True
        self.smoothings.append((op["other"], self.twins[smoothing.children[0].quantizer]))  # type: ignore[index]
        return op.output

    def _counterpart(self, variable: Variable, graph: Graph, found: dict[Operation, Operation]) -> Variable | None:
        if variable.producer is None:
            return graph.inputs.get(variable.name)
        if (op := found.get(variable.producer)) is None:
            return None
        return graph.operations[op._node.meta.get("unfused_norm", op.name)].outputs[variable.output_index or 0]


def _smoothing(site: Operation | None) -> Operation | None:
    """The multiplication that smoothing put before a quantizer."""
    producer = site.inputs[0].producer if site and site.quantizer else None
    return producer if producer and producer._node.meta.get("smooths") else None


def _keys(graph: Graph) -> dict[Operation, Hashable]:
    """Names by which an operation is known again in another capture."""
    seen: Counter[Hashable] = Counter()
    keys: dict[Operation, Hashable] = {}
    for op in graph.operations.values():
        if not (op.quantizer or op.output.is_constant or op._node.meta.get("smooths")):
            seen[place := (op.module, op.type, "" if layers_of(op) else op.source)] += 1
            keys[op] = place, seen[place]
    return keys
