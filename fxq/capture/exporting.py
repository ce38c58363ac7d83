"""Running torch.export quietly, with dynamic axes, and without a trace on the user's model."""

import gc
import io
import logging
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fxq._support import internals
from fxq._support.deferred import Deferred
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq.capture.tensors import check_dense

_DEFERRED = "_fxq_deferred"
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """The setting in which PyTorch keeps axes dynamic, less its warnings and its dumps of failed graphs."""
    with (
        exclusively(),
        _without_logging_or_collection(),
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
        internals.keeping_axes_dynamic(),
    ):
        yield


@contextmanager
def _without_logging_or_collection() -> Iterator[None]:
    disabled, collects = logging.root.manager.disable, gc.isenabled()
    logging.disable(logging.ERROR)
    gc.disable()  # tracing makes many small objects, and each full collection walks every imported library
    try:
        yield
    finally:
        logging.disable(disabled)
        if collects:
            gc.enable()


def export(module: nn.Module, tensors: Sequence[Tensor], axes: Sequence[Mapping[int, str]]) -> ExportedProgram:
    """Capture `module(*tensors)`. Call it under `quiet_tracing`."""
    # Copies, since export takes one tensor given twice for one input, and a view for its base.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    dynamic = tuple(dict.fromkeys(own, Dim.AUTO) for own in axes)
    program = torch.export.export(module, examples, dynamic_shapes=(dynamic,), strict=False)
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.target and node.users and isinstance(stored := node.meta["val"], Tensor):
            check_dense(spec.target.partition(".")[2], stored)  # the path begins in a wrapper
    return program


@contextmanager
def without_deferred(model: nn.Module) -> Iterator[None]:
    """Tracing reads no values, so one number stands for each such parameter. `original` leads back from it."""
    places = [
        (module, name, own)
        for module in model.modules()
        for name, own in module.named_parameters(recurse=False)
        if isinstance(own, Deferred)
    ]
    hollow = {
        id(own): nn.Parameter(torch.zeros((), dtype=own.dtype, device=own.device).expand(own.shape), own.requires_grad)
        for *_, own in places
    }
    for module, name, own in places:
        vars(hollow[id(own)])[_DEFERRED] = own
        setattr(module, name, hollow[id(own)])
    try:
        yield
    finally:
        for module, name, own in places:
            setattr(module, name, own)


def original(tensor: Tensor) -> Tensor:
    return getattr(tensor, _DEFERRED, tensor)


@contextmanager
def in_mode(model: nn.Module, *, training: bool = False) -> Iterator[None]:
    """Put `model` in a mode, then restore its modes and whatever attributes, hooks and caches its forward leaves.

    Norms that have running statistics always use them.
    """
    attributes = [vars(module) for module in model.modules()]
    containers = [value for own in attributes for value in own.values() if type(value) in _CONTAINERS]
    saved = [(container, container.copy()) for container in (*attributes, *containers)]
    try:
        with suppress(NotImplementedError):  # an exported module's mode is fixed
            model.train(training)
        for module in model.modules():
            if isinstance(module, internals.NormWithStatistics):
                module.training = False
        yield
    finally:
        for container, content in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
