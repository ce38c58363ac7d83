"""From a model in training to a graph that exports."""

import copy
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxq._support.distributed import whole
from fxq.errors import FxqError
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers, layer_of, unquantized
from fxq.ir.queries import locate
from fxq.ir.views import Operation
from fxq.passes.transforms import prepend, untie
from fxq.planning.insertion import prefer_channels_last
from fxq.training.quantizer_set import QuantizerSet
from fxq.training.quantizers import TrainableBias, TrainableConstant, TrainableWeight

_NEUTRAL = {"sub": 0, "mul": 1}
_KINDS: dict[str, Literal["scale", "shift"]] = {"sub": "shift", "mul": "scale"}


def freeze(calibrated: Graph, current: Graph, quantizers: QuantizerSet) -> Graph:
    """`calibrated` with the values of the float graph `current`, and with the scales that `quantizers` have now."""
    graph, quantizers = on_device(calibrated, current.device), _gathered(quantizers, current.device)
    _take_constants(graph, current)
    nodes = [op for op in graph.operations.values() if op.quantizer]
    for node in nodes:
        for type, vector in quantizers.vectors_at(node).items():
            if vector.ne(_NEUTRAL[type]).any():
                _smooth(node, type, vector)
    plain: dict[object, Any] = {}
    for node in sorted(nodes, key=lambda op: isinstance(quantizers.at[op.name], TrainableBias)):  # they need the others
        if not (trainable := quantizers.at[node.name]).enabled:
            graph.remove(node)
        elif trainable not in plain:
            if isinstance(trainable, TrainableBias):
                source, weight = map(plain.get, trainable.sources)
                plain[trainable] = trainable.freeze((source, weight) if source and weight else None)
            elif isinstance(trainable, TrainableWeight | TrainableConstant):
                plain[trainable] = trainable.freeze(node.inputs[0].value)
            else:
                plain[trainable] = trainable.freeze()
            graph._set_quantizer(node, plain[trainable])
    prefer_channels_last(graph)
    graph._adopt(graph.plan)
    return graph.requires_grad_(False).eval()


def without_weights(calibrated: Graph) -> Graph:
    """A copy that takes little memory. `freeze` fills it again."""
    graph = calibrated._fork()
    for layer in all_layers(graph):
        if quantizer := layer.weight_quantizer:
            hollow(graph.module, layer.weight.name)
            hollow(quantizer, "code_offsets")
    return graph


def hollow(module: nn.Module, path: str) -> None:
    """Keep the type of a tensor, and free its memory."""
    tensor = storage.get(module, path)
    empty = tensor.new_zeros(()).expand(tensor.shape)
    storage.put(module, path, nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty)


def on_device(graph: Graph, device: torch.device) -> Graph:
    """A copy that can be edited."""
    return graph._fork() if graph.device == device else graph.copy().to(device)


def _gathered(quantizers: QuantizerSet, device: torch.device) -> QuantizerSet:
    """Every rank of a sharded model holds only a part of each gain, and a spread model has several devices."""
    tensors = {id(buffer): buffer.to(device) for buffer in quantizers.buffers()}
    tensors |= {id(gain): nn.Parameter(whole(gain).detach().to(device)) for gain in quantizers.parameters()}
    return copy.deepcopy(quantizers, tensors)


def _take_constants(graph: Graph, current: Graph) -> None:
    for op in graph.operations.values():
        inputs = list(map(unquantized, op.inputs))
        if not op.quantizer and any(variable.is_parameter for variable in inputs):
            sources = other.inputs if (other := current.operations.get(op.name)) else []
            if [source.shape for source in sources] != [variable.shape for variable in inputs]:
                raise FxqError(f"{locate(op)} no longer folds as it did. Check its parameters for NaN and infinity.")
            for variable, source in zip(inputs, sources, strict=True):
                if variable.is_parameter:
                    variable.value = source.value


def _smooth(node: Operation, type: str, vector: Tensor) -> None:
    layers, kind = list(filter(None, map(layer_of, node.children))), _KINDS[type]
    prepend(kind, vector, node, layers[0])
    for layer in layers:
        layer.op._record(kind)
        if type == "mul":
            if not layer.weight.sole_consumer:
                untie(layer)
            layer.weight.value = layer.weight.value / vector
        elif layer.bias:
            layer.bias.value = layer.bias.value + layer.weight.value @ vector
