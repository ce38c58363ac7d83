"""Running torch.export quietly, and with dynamic axes."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fxq._support import internals
from fxq._support.deferred import Deferred
from fxq._support.precision import without_autocast, without_inherited_precision
from fxq._support.threads import exclusively, silenced
from fxq.capture.tensors import check_dense

_DEFERRED = "_fxq_deferred"


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """The setting in which PyTorch keeps axes dynamic."""
    with quiet_exporting(), internals.keeping_axes_dynamic():
        yield


@contextmanager
def quiet_exporting() -> Iterator[None]:
    """PyTorch's own setting, whatever the caller has switched on, less its warnings and its dumps of failed graphs."""
    with (
        exclusively(),
        silenced(),
        _without_collection(),
        internals.listing_operators_once(),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
        without_inherited_precision(),
    ):
        yield


@contextmanager
def _without_collection() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()  # tracing makes many small objects, and each full collection walks every imported library
    try:
        yield
    finally:
        if collects:
            gc.enable()


def export(module: nn.Module, tensors: Sequence[Tensor], axes: Sequence[Mapping[int, str]]) -> ExportedProgram:
    """Capture `module(*tensors)`. Call it under `quiet_tracing`."""
    # Copies, since export takes one tensor given twice for one input, and a view for its base.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    dynamic = tuple(dict.fromkeys(of_input, Dim.AUTO) for of_input in axes)
    program = torch.export.export(module, examples, dynamic_shapes=(dynamic,), strict=False)
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.target and node.users and isinstance(stored := node.meta["val"], Tensor):
            check_dense(spec.target.partition(".")[2], stored)  # the path begins in a wrapper
    return program


def hollow_parameters(model: nn.Module) -> dict[int, Tensor]:
    """For each deferred one, by its id. Tracing reads no values, so one number will do. `original` leads back."""
    hollow: dict[int, Tensor] = {}
    for deferred in (parameter for parameter in model.parameters() if isinstance(parameter, Deferred)):
        zeros = torch.zeros((), dtype=deferred.dtype, device=deferred.device).expand(deferred.shape)
        hollow[id(deferred)] = nn.Parameter(zeros, deferred.requires_grad)
        vars(hollow[id(deferred)])[_DEFERRED] = deferred
    return hollow


def original(tensor: Tensor) -> Tensor:
    return getattr(tensor, _DEFERRED, tensor)
