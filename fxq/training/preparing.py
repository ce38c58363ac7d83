"""From the user's model to a copy of it that trains with a calibrated graph's quantizers."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.adapters import run_merged
from fxq.capture.axes import Axes, DynamicShapes
from fxq.capture.calls import Recording, tensors_of
from fxq.capture.copying import copy_of
from fxq.capture.tracing import Model, capture, unwrapped
from fxq.capture.trial import Trial
from fxq.ir import storage
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.rewrite.engine import canonicalize
from fxq.training.attaching import Ports, attach
from fxq.training.batching import Batching
from fxq.training.call_hooks import CallHook
from fxq.training.captured import Captured
from fxq.training.quantizer_set import QuantizerSet
from fxq.training.unfolded import Unfolded


class Preparation:
    """Captures a copy of the model, and later gives that copy the quantizers.

    Attributes:
        model: the copy, or the model itself if that is a graph or a program.
        unfolded: the latest capture, with nothing folded.
    """

    def __init__(self, model: Model) -> None:
        self._is_python = isinstance(model, nn.Module) and not isinstance(model, Graph)
        self.model = copy_of(unwrapped(model)) if self._is_python else model  # type: ignore[arg-type]
        if self._is_python:
            run_merged(self.model)  # type: ignore[arg-type]

    def capture(self, arguments: Mapping[str, Any], dynamic_shapes: DynamicShapes, varying: Axes) -> Graph:
        recording = Recording()
        with recording.of(self.model) if self._is_python else nullcontext():  # type: ignore[arg-type]
            self.unfolded = capture(self.model, arguments, dynamic_shapes, varying)
        self._ports = Ports(self.unfolded, recording) if self._is_python else None
        compute_in_float32(self.unfolded)
        canonicalize(self.unfolded)
        return self.unfolded.copy()

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """For each name that capture may give one of the model's tensors, the first path of that tensor."""
        if not isinstance(self.model, nn.Module):
            named = list(self.model.state_dict.items())
        else:
            owner = self.model.module if isinstance(self.model, Graph) else self.model
            named = [*owner.named_parameters(remove_duplicate=False), *owner.named_buffers(remove_duplicate=False)]
        first: dict[int, str] = {}
        return {storage.free_path(nn.Module(), path): first.setdefault(id(tensor), path) for path, tensor in named}

    def frozen_layers(self) -> set[str]:
        """The modules whose weight does not train. An adapter's is the small part of it."""
        modules = set()
        for layer in all_layers(self.unfolded):
            sources = [layer.weight, *(variable for op in layer.weight.upstream() for variable in op.inputs)]
            tensors = [source.value for source in sources if source.is_parameter]
            if tensors and isinstance(main := max(tensors, key=torch.numel), nn.Parameter) and not main.requires_grad:
                modules.add(layer.op.module)
        return modules

    def attached(self, calibrated: Graph, trainables: QuantizerSet) -> tuple[nn.Module, Batching]:
        """In float32, as all of a graph is. Call it once."""
        graph = self.unfolded.to(calibrated.device)
        results = (
            self._ports.results.values()
            if self._ports
            else [output._names for op in graph.operations.values() for output in op.outputs]
        )
        paths, unfolded = (
            self.paths,
            Unfolded(graph, calibrated, trainables, {name for names in results for name in names}),
        )
        batching = Batching(unfolded.batched, unfolded.activations, paths)
        if self._ports is None or not isinstance(self.model, nn.Module):
            return Captured(unfolded, paths), batching
        # A model that its user has spread over several devices has code that counts on it.
        is_spread = len({tensor.device for tensor in (*self.model.parameters(), *self.model.buffers())}) > 1
        model = self.model.float() if is_spread else self.model.float().to(calibrated.device)
        hooks = attach(model, unfolded, self._ports, paths)
        if is_spread:
            _place_trainables(model, calibrated, trainables)
        _spare_copies(model, calibrated, [hook for hook in hooks if hook.writes_in_place])
        return model, batching


def _place_trainables(model: nn.Module, graph: Graph, trainables: QuantizerSet) -> None:
    """Move each to the device of what it quantizes, which a trial shows."""

    def follow(trainable: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        trainable.to(inputs[0].device)

    with ExitStack() as handles:
        for trainable in trainables.owners:
            handles.enter_context(trainable.register_forward_pre_hook(follow))
        _trial(model, graph)


def _spare_copies(model: nn.Module, graph: Graph, hooks: list[CallHook]) -> None:
    """Most code goes on with what an in-place call returns. A trial tells whether this model's does."""

    def outputs(writes_back: bool) -> list[Tensor]:
        for hook in hooks:
            hook.writes_back = writes_back
        return _trial(model, graph)

    if hooks and not all(map(torch.equal, outputs(writes_back=True), outputs(writes_back=False))):
        for hook in hooks:
            hook.writes_back = True


def _trial(model: nn.Module, graph: Graph) -> list[Tensor]:
    """The model's outputs for the graph's sample."""
    inputs = (tensor.float() if tensor.is_floating_point() else tensor for tensor in graph._sample)
    args, kwargs = graph._signature.parameters.unbind(graph._signature.arguments.build(inputs))
    return tensors_of(Trial(model)(*args, **kwargs))
