"""The user's model around a converted graph. The graph serves the calls that it can, and their code the others."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support import internals
from fxq.backends.pytorch.layers import IntegerLayers
from fxq.backends.pytorch.restored import RestoredPiece, RestoredWeight, Rotation
from fxq.capture.calls import with_forward
from fxq.errors import FxqError, SpeedWarning, warn
from fxq.ir.graph import Graph
from fxq.ir.trees import CONSTANT_TYPES
from fxq.modules.hollowing import HollowModel
from fxq.modules.replacing import Stored, replace_tensors
from fxq.modules.tying import named_tensors
from fxq.modules.whereabouts import Piece, rotation_matrix


def with_own_code(hollow: HollowModel, graph: Graph, layers: IntegerLayers, converted: nn.Module) -> nn.Module:
    """`converted` runs `graph` on `layers`, and holds the weights. The model's code reads them there."""
    model, rotations = hollow.copy_of_model(graph.device), nn.ModuleDict()

    def restored(piece: Piece) -> RestoredPiece:
        variable, rotation = graph.variables[piece.variable], None
        if piece.turned_axis is not None:
            if (width := str(variable.shape[piece.turned_axis])) not in rotations:
                rotations[width] = Rotation(rotation_matrix(int(width), graph.device))
            rotation = rotations[width]
        return RestoredPiece(piece, layers.source_of(variable), variable.value.detach(), rotation)  # type: ignore[arg-type]

    by_module = defaultdict[nn.Module, dict[str, Stored]](dict)
    for path, empty in named_tensors(model).items():
        if found := hollow.weights.get(path):
            owner, _, name = path.rpartition(".")
            weight = RestoredWeight(list(map(restored, found.pieces)), is_transposed=found.is_transposed)
            by_module[model.get_submodule(owner)][name] = Stored(weight, empty, graph.device)
    for module, stored in by_module.items():
        replace_tensors(module, stored)
        if _has_kernel(module):
            module.forward = with_forward(module, _linear)
    # Not in the model itself, whose code may run all its children in turn.
    childless = (one for one in model.modules() if [*one.parameters()] and not [*one.children()])
    host = next(itertools.chain((one for stored in by_module.values() for one in stored.values()), childless), model)
    host.converted, host.rotations = converted, rotations
    if not internals.hooks_of(model):  # which the graph would apply once more
        own_forward, model.forward = vars(model).get("forward"), with_forward(model, _forward)
        vars(model)["_fxq_shortcut"] = _Shortcut(model.eval(), converted, own_forward)
    return model.eval()


def _has_kernel(module: Any) -> bool:
    if type(module).forward is not nn.Linear.forward or "forward" in vars(module):
        return False
    matrix = module.packed_weight.source.matrix if hasattr(module, "packed_weight") else None
    return matrix is not None and matrix.is_packed


def _linear(layer: Any, input: Tensor) -> Tensor:
    result = layer.packed_weight.source.matrix.product(input)
    return (result if layer.bias is None else result + layer.bias).to(input.dtype)


class _Shortcut:
    """The converted graph, and the settings, submodules and hooks that the model had when that was captured."""

    def __init__(self, model: nn.Module, converted: nn.Module, own_forward: Any) -> None:
        self.converted, self.own_forward = converted, own_forward
        inside = set(converted.modules())
        self._captured = [(module, _settings(module, model)) for module in model.modules() if module not in inside]

    @torch.compiler.assume_constant_result
    def is_current(self) -> bool:
        try:
            return all(settings.items() <= vars(module).items() for module, settings in self._captured)
        except (RuntimeError, ValueError):  # a number has become a tensor or an array
            return False


def _settings(module: nn.Module, model: nn.Module) -> dict[str, Any]:
    settings = {name: value for name, value in vars(module).items() if isinstance(value, CONSTANT_TYPES)}
    settings = {name: value for name, value in settings.items() if name != "training" and not name.startswith("_")}
    return settings | internals.registries_of(module, with_hooks=module is not model)


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    shortcut, reason = model._fxq_shortcut, "Its settings, submodules or hooks have changed."
    if shortcut.is_current():
        try:
            return shortcut.converted(*args, **kwargs)
        except FxqError as misfit:
            reason = str(misfit)
    if not torch.compiler.is_compiling():
        warn(f"The converted model runs its own code, which is slower than its captured graph. {reason}", SpeedWarning)
    if shortcut.own_forward is None:
        return type(model).forward(model, *args, **kwargs)
    return shortcut.own_forward(*args, **kwargs)
