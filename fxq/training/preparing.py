"""From the user's model to a copy of it that trains with a calibrated graph's quantizers."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.distributed import whole
from fxq._support.internals import NormWithStatistics
from fxq.capture.adapters import run_merged, tensor_at
from fxq.capture.axes import Axes, DynamicShapes
from fxq.capture.calls import Recording, tensors_of
from fxq.capture.copying import copy_of
from fxq.capture.skeleton import is_transformers_model
from fxq.capture.tracing import Model, capture, unwrapped
from fxq.capture.trial import Trial
from fxq.errors import FxqError, some
from fxq.execution.probes import first_probes
from fxq.ir import storage
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.modules.intercepting import CallHook
from fxq.modules.tying import first_paths, named_tensors
from fxq.planning.planner import Planner
from fxq.rewrite.engine import canonicalize, normalize
from fxq.rewrite.identities import DROPOUTS
from fxq.training.attaching import Ports, attach
from fxq.training.batching import Batching
from fxq.training.captured import Captured
from fxq.training.decomposing import decompose_calls
from fxq.training.freezing import hollow, on_device
from fxq.training.quantizer_set import QuantizerSet
from fxq.training.unfolded import Unfolded


class Preparation:
    """A copy of the model with its capture. Call `capture` as often as needed, `settle` once, and then the others.

    Attributes:
        model: the copy. Until it is settled, a graph or a program stands here itself.
        paths: for each of the model's tensors that the capture reads, by its name there, its first path.
    """

    def __init__(self, model: Model) -> None:
        self._is_python = isinstance(model, nn.Module) and not isinstance(model, Graph)
        self.model: Any = copy_of(unwrapped(model)) if self._is_python else model  # type: ignore[arg-type]
        if self._is_python:
            _without_hub_kernels(self.model)
            run_merged(self.model)  # type: ignore[arg-type]

    def capture(self, arguments: Mapping[str, Any], shapes: DynamicShapes, varying: Axes, planner: Planner) -> Graph:
        """Nothing is folded in it yet."""
        recording, self._skipped_rules = Recording(), planner.backend._skipped_rules
        with recording.of(self.model) if self._is_python else nullcontext():
            self._unfolded = capture(self.model, arguments, shapes, varying)
        self._unfolded._own_weights()
        self._ports = Ports(self._unfolded, recording) if self._is_python else None
        compute_in_float32(self._unfolded)
        canonicalize(self._unfolded)
        decompose_calls(self._unfolded, planner)
        return self._unfolded.copy()

    def settle(self, device: torch.device) -> nn.Module:
        """The module that trains, in float32 as all of a graph is. From now on, it alone holds the values."""
        graph, model = self._unfolded.to(device), self.model
        self.paths = {name: path for name, path in _paths(model).items() if _is_stored(graph, name)}
        if not self._is_python:
            self.model = Captured(graph, self.paths)
        elif not _is_spread(model.float()):  # or its code counts on its devices
            model.to(device)
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        for name in self.paths:
            hollow(graph.module, name)
        return self.model

    def frozen_layers(self) -> set[str]:
        """The modules whose weight does not train. An adapter's is the small part of it."""
        modules = set()
        for layer in all_layers(self._unfolded):
            sources = [layer.weight, *(variable for op in layer.weight.upstream() for variable in op.inputs)]
            tensors = [source.value for source in sources if source.is_parameter]
            if tensors and isinstance(main := max(tensors, key=torch.numel), nn.Parameter) and not main.requires_grad:
                modules.add(layer.op.module)
        return modules

    def attach(self, calibrated: Graph, quantizers: QuantizerSet) -> Batching:
        """Make the model's calls meet `quantizers`, in place of any earlier ones."""
        graph = on_device(self._unfolded, calibrated.device)
        results = self._ports.results.values() if self._ports else [value._names for value in graph.variables.values()]
        unfolded = Unfolded(graph, calibrated, quantizers, {name for names in results for name in names})
        if self._ports is None:
            self.model.attach(unfolded)
        else:
            hooks = attach(self._modules | self._present_norms(), unfolded, self._ports, self.paths)
            if _is_spread(self.model):
                _place_quantizers(self.model, calibrated, quantizers)
            _spare_copies(self.model, calibrated, [hook for hook in hooks if hook.writes_in_place])
        return Batching(unfolded.batched, unfolded.activations, self.paths)

    def float_graph(self, model: nn.Module, device: torch.device) -> Graph:
        """Normalized, with the present values of `model`, which is the copy or a wrapper of it."""
        computing = {op.module for op in self._unfolded.operations.values() if op.type not in DROPOUTS}
        computing -= self._present_norms().keys()  # only their tensors are read
        present = set(model.modules())
        if gone := [
            repr(path) for path, module in self._modules.items() if path in computing and module not in present
        ]:
            raise FxqError(
                f"The model no longer has the modules that prepare_qat captured at {some(gone)}, so the result "
                "would not be the model that trained. Replace modules before prepare_qat."
            )
        graph = on_device(self._unfolded, device)
        for name, path in self.paths.items():
            variable = graph.variables[name]
            variable.value = whole(tensor_at(model, path)).to(variable.dtype)
        normalize(graph, skip=self._skipped_rules)
        return graph

    def _present_norms(self) -> dict[str, nn.Module]:
        """They may have been swapped, as for a SyncBatchNorm."""
        paths = (path for path, module in self._modules.items() if path and isinstance(module, NormWithStatistics))
        return {path: getattr(self._modules[path.rpartition(".")[0]], path.rpartition(".")[2]) for path in paths}


def _without_hub_kernels(model: Any) -> None:
    """With those, transformers replaces the `forward` of some modules at each change of mode, and so their hooks."""
    for module in filter(is_transformers_model, model.modules()):
        if getattr(module, "use_kernels", False):
            module.use_kernels = False


def _paths(model: Model) -> dict[str, str]:
    """For each name that capture may give one of the model's tensors, the first path of that tensor."""
    owner = model.module if isinstance(model, Graph) else model
    tensors = named_tensors(owner) if isinstance(owner, nn.Module) else owner.state_dict
    return {storage.free_path(nn.Module(), path): first for path, first in first_paths(tensors).items()}


def _is_stored(graph: Graph, name: str) -> bool:
    return name in graph.variables and graph.variables[name].is_parameter


def _is_spread(model: nn.Module) -> bool:
    return len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1


def _place_quantizers(model: nn.Module, graph: Graph, quantizers: QuantizerSet) -> None:
    """Move each to the device of what it quantizes, which a trial shows."""

    def follow(trainable: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        trainable.to(inputs[0].device)

    with ExitStack() as handles:
        for trainable in quantizers.children():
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
    """The model's outputs for the graph's sample or, once that is lost to pickling, for one that is made up."""
    inputs = (tensor.float() if tensor.is_floating_point() else tensor for tensor in next(first_probes(graph)).inputs)
    args, kwargs = graph._signature.parameters.unbind(graph._signature.arguments.build(inputs))
    return tensors_of(Trial(model)(*args, **kwargs))
