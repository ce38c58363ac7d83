"""From a model in training to a graph that exports."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxq._support.distributed import whole
from fxq._support.internals import NormWithStatistics
from fxq._support.threads import exclusively
from fxq.capture.adapters import tensor_at
from fxq.errors import FxqError, some
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers, inserted_before, layer_of, unquantized
from fxq.ir.queries import locate
from fxq.ir.views import Variable
from fxq.planning.insertion import prefer_channels_last
from fxq.planning.ownership import input_sites
from fxq.rewrite.engine import normalize
from fxq.rewrite.identities import DROPOUTS
from fxq.training.quantizer_set import VECTOR_NAMES, QuantizerSet
from fxq.training.quantizers import TrainableBias, TrainableQuantizer, TrainableWeight

_NEUTRAL = {"sub": 0, "mul": 1}


class Deployment:
    """The calibrated graph, and the float one that it was normalized from, both without the model's values."""

    def __init__(self, unfolded: Graph, calibrated: Graph, trainables: QuantizerSet, paths: Mapping[str, str]) -> None:
        self._unfolded, self.calibrated = unfolded._fork(), calibrated._fork()
        self.paths = {stored.name: paths[stored.name] for stored in _parameters(unfolded) if stored.name in paths}
        self._trainables = {
            op.name: trainables.of[op.quantizer] for op in calibrated.operations.values() if op.quantizer
        }
        self._modules: dict[str, nn.Module] = {}
        for name in self.paths:
            _hollow(self._unfolded.module, name)
        for layer in all_layers(self.calibrated):
            if quantizer := layer.weight_quantizer:
                _hollow(self.calibrated.module, layer.weight.name)
                _hollow(quantizer, "code_offsets")

    def note_modules(self, model: nn.Module) -> None:
        """Those whose code the graph stands for. Norms may be swapped, since only their tensors are read."""
        computing = {op.module for op in self._unfolded.operations.values() if op.type not in DROPOUTS}
        self._modules = {
            path: module
            for path, module in model.named_modules()
            if path in computing and not isinstance(module, NormWithStatistics)
        }

    @exclusively()
    @torch.no_grad()
    def freeze(self, model: nn.Module, device: torch.device) -> tuple[Graph, Graph]:
        """The quantized graph with the model's present values, and the float one that it has them from."""
        present = set(model.modules())
        if replaced := [repr(path) for path, module in self._modules.items() if module not in present]:
            raise FxqError(
                f"The model no longer has the modules that prepare_qat captured at {some(replaced)}, so the result "
                "would not be the model that trained. Replace modules before prepare_qat."
            )
        current, graph, trainables = (
            _moved(self._unfolded, device),
            _moved(self.calibrated, device),
            self._whole_trainables(device),
        )
        for name, path in self.paths.items():
            variable = current.variables[name]
            variable.value = whole(tensor_at(model, path)).to(variable.dtype)
        normalize(current)
        _take_constants(graph, current)
        _smooth(graph, trainables)
        _take_quantizers(graph, trainables)
        prefer_channels_last(graph)
        graph._adopt(graph.plan)
        return graph.requires_grad_(False).eval(), current

    def _whole_trainables(self, device: torch.device) -> dict[str, TrainableQuantizer]:
        """Every rank of a sharded model holds only a part of each gain, and a spread model has several devices."""
        gains = {
            id(gain): whole(gain).to(device)
            for trainable in self._trainables.values()
            for gain in trainable.parameters()
        }
        buffers = {
            id(buffer): buffer.to(device) for trainable in self._trainables.values() for buffer in trainable.buffers()
        }
        return copy.deepcopy(
            self._trainables, buffers | {key: nn.Parameter(gain.detach()) for key, gain in gains.items()}
        )


def _parameters(graph: Graph) -> list[Variable]:
    return [variable for variable in graph.variables.values() if variable.is_parameter]


def _hollow(module: nn.Module, path: str) -> None:
    """Keep the type of a tensor, and free its memory."""
    tensor = storage.get(module, path)
    empty = tensor.new_zeros(()).expand(tensor.shape)
    storage.put(module, path, nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty)


def _moved(graph: Graph, device: torch.device) -> Graph:
    return graph._fork() if graph.device == device else graph.copy().to(device)


def _take_constants(graph: Graph, current: Graph) -> None:
    for op in graph.operations.values():
        if not (op.quantizer or op._inserted) and any(unquantized(variable).is_parameter for variable in op.inputs):
            other = current.operations.get(op.name)
            if other is None or [variable.shape for variable in other.inputs] != [
                variable.shape for variable in op.inputs
            ]:
                raise FxqError(f"{locate(op)} no longer folds as it did. Check its parameters for NaN and infinity.")
            for variable, theirs in zip(map(unquantized, op.inputs), other.inputs, strict=True):
                if variable.is_parameter:
                    variable.value = theirs.value


def _smooth(graph: Graph, trainables: Mapping[str, TrainableQuantizer]) -> None:
    for site in input_sites(graph):
        steps = inserted_before(site)
        for type, step in steps.items():
            step["other"].value = vector = getattr(trainables[site.name], VECTOR_NAMES[type])
            for layer in filter(None, map(layer_of, site.children)):
                if type == "mul":
                    layer.weight.value = layer.weight.value / vector
                elif layer.bias:
                    layer.bias.value = layer.bias.value + layer.weight.value @ vector
        for type, step in steps.items():
            if step["other"].value.eq(_NEUTRAL[type]).all():
                graph.remove(step)


def _take_quantizers(graph: Graph, trainables: Mapping[str, TrainableQuantizer]) -> None:
    plain: dict[object, Any] = {}
    sites = [op for op in graph.operations.values() if op.quantizer]
    for site in sorted(
        sites, key=lambda site: isinstance(trainables[site.name], TrainableBias)
    ):  # they need the others
        if not (trainable := trainables[site.name]).enabled:
            graph.remove(site)
        elif trainable not in plain:
            if isinstance(trainable, TrainableBias):
                plain[trainable] = trainable.freeze(
                    tuple(map(plain.get, trainable.sources)) if trainable.sources[0] in plain else None
                )  # type: ignore[arg-type]
            else:
                plain[trainable] = (
                    trainable.freeze(site.inputs[0].value)
                    if isinstance(trainable, TrainableWeight)
                    else trainable.freeze()
                )
            graph._set_quantizer(site, plain[trainable])
