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
from fxq.passes.smoothquant import smoothing_steps
from fxq.training.quantizers import TrainableActivation, TrainableBias, TrainableDynamic, TrainableWeight

_DROPOUTS = ("dropout", "feature_dropout")
_INVERSES = {"sub": "add", "mul": "div"}
_VECTOR_NAMES = {"sub": "centre", "mul": "smoothing"}  # in a state_dict


class Transplant:
    """A calibrated graph, with a trainable twin for each of its quantizers.

    Attributes:
        twins: by the quantizer that each starts as.
        owners: for each twin, the paths of the user's modules that it belongs to.
        smoothings: each constant of a capture that smoothing put there, with the twin that holds it and its name there.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._keys = graph, _keys(graph)
        self.twins: dict[nn.Module, nn.Module] = {}
        self.owners: dict[nn.Module, list[str]] = {}
        self.smoothings: list[tuple[Variable, nn.Module, str]] = []
        self._holders: dict[Operation, nn.Module] = {}
        readers: dict[nn.Module | None, list[str]] = {}
        for layer in all_layers(graph):
            readers.setdefault(layer.input.quantizer, []).append(layer.op.module)
        for site in self._sites():
            quantizer, producer = site.quantizer, site.inputs[0].producer
            make = TrainableActivation if isinstance(quantizer, ActivationQuantizer) else TrainableDynamic
            owners = readers.get(quantizer) or ([producer.module] if producer else [])
            self._adopt(quantizer, make(quantizer), owners)  # type: ignore[arg-type]
            for step in smoothing_steps(site).values():
                self._holders.setdefault(step, self.twins[quantizer])  # type: ignore[index]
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
        steps, plain, bias = smoothing_steps(layer.input.producer), other.weight, other.bias
        weight = self._apply("div", plain, steps["mul"]) if "mul" in steps else plain
        # It differs where something stands between the layer and its BatchNorm in this mode alone.
        if not torch.allclose(weight.value, layer.weight.value, rtol=1e-4, atol=1e-8):
            op.graph._erase_unused([weight])
            return False
        op.set_input(layer.weight_port, op.graph._quantize(weight, self.twins[layer.weight_quantizer]))  # type: ignore[index]
        if "sub" in steps:
            lost = self._apply("matmul", plain, steps["sub"])
            bias = op.graph.add_operation("add", [bias, lost]).output if bias else lost
        if layer.bias_quantizer and bias:
            op.set_input("bias", op.graph._quantize(bias, self.twins[layer.bias_quantizer], weight))
        return True

    def _give_site(self, site: Operation, graph: Graph, found: dict[Operation, Operation]) -> None:
        twin, steps = self.twins[site.quantizer], list(smoothing_steps(site).values())  # type: ignore[index]
        if not steps and site.inputs[0].sole_consumer and (source := self._counterpart(site.inputs[0], graph, found)):
            graph.replace(source, graph._quantize(source, twin))  # type: ignore[arg-type]
            return
        quantized: dict[Variable, Variable] = {}
        for reader, port in site.output.uses:
            if (op := found.get(reader)) is None or port >= len(op.inputs):
                continue
            # Dropout stretches what it keeps beyond the calibrated range, so the quantizer goes before it.
            last, last_port = op, port
            while (before := op.inputs[port].producer) and before.type in _DROPOUTS and before.output.sole_consumer:
                op, port = before, 0
            if (source := op.inputs[port]) not in quantized:
                quantized[source] = graph._quantize(self._smoothed(source, steps), twin)  # type: ignore[arg-type]
            if op == last:
                op.set_input(port, quantized[source])
            else:  # what is dropped must become the model's own zero, not the centre
                op.set_input(port, self._unsmoothed(quantized[source], steps))
                last.set_input(last_port, self._smoothed(last.inputs[last_port], steps))

    def _smoothed(self, variable: Variable, steps: list[Operation]) -> Variable:
        for step in steps:
            variable = self._apply(step.type, variable, step)
        return variable

    def _unsmoothed(self, variable: Variable, steps: list[Operation]) -> Variable:
        for step in reversed(steps):
            variable = self._apply(_INVERSES[step.type], variable, step)
        return variable

    def _apply(self, type: str, variable: Variable, step: Operation) -> Variable:
        """An operation on `variable` and the vector of a smoothing step."""
        op = variable.graph.add_operation(type, [variable, step["other"].value], name=f"smooth_{type}")
        op._origin["smooths"] = True
        self.smoothings.append((op["other"], self._holders[step], _VECTOR_NAMES[step.type]))
        return op.output

    def _counterpart(self, variable: Variable, graph: Graph, found: dict[Operation, Operation]) -> Variable | None:
        if variable.producer is None:
            return graph.inputs.get(variable.name)
        if (op := found.get(variable.producer)) is None:
            return None
        return graph.operations[op._origin.get("unfused_norm", op.name)].outputs[variable.output_index or 0]


def _keys(graph: Graph) -> dict[Operation, Hashable]:
    """Names by which an operation is known again in another capture."""
    seen: Counter[Hashable] = Counter()
    keys: dict[Operation, Hashable] = {}
    for op in graph.operations.values():
        if not (op.quantizer or op.output.is_constant or op._origin.get("smooths")):
            seen[place := (op.module, op.type, "" if layers_of(op) else op.source)] += 1
            keys[op] = place, seen[place]
    return keys
