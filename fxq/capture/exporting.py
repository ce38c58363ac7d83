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
from torch.export import Dim, ExportedProgram, _patches
from torch.fx.experimental import _config as shape_config

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


@contextmanager
def quiet_tracing(*, gradients: bool = False) -> Iterator[None]:
    """The setting in which PyTorch keeps axes dynamic, less its warnings and its dumps of failed graphs."""
    recurrent = torch.ops.aten.lstm.input, torch.ops.aten.gru.input
    logger = logging.getLogger("torch")
    disabled, collects = logger.manager.disable, gc.isenabled()
    logging.disable(logging.ERROR)
    gc.disable()  # tracing makes many small objects, and each full collection walks every imported library
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            torch.inference_mode(False),
            torch.set_grad_enabled(gradients),
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]  # else a size of 1 is fixed
            _patches.register_lstm_while_loop_decomposition(),  # else the length is fixed
            _patches.register_gru_while_loop_decomposition(),
        ):
            for operator in recurrent:
                operator._dispatch_cache.clear()
            yield
    finally:
        logging.disable(disabled)
        if collects:
            gc.enable()
        for operator in recurrent:
            operator._dispatch_cache.clear()


def export(module: nn.Module, tensors: Sequence[Tensor], axes: Sequence[Mapping[int, str]]) -> ExportedProgram:
    """Capture `module(*tensors)`. Call it under `quiet_tracing`."""
    # Copies, since export takes one tensor given twice for one input, and a view for its base.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    dynamic = tuple(dict.fromkeys(own, Dim.AUTO) for own in axes)
    return torch.export.export(module, examples, dynamic_shapes=(dynamic,), strict=False)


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
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.training = False
        yield
    finally:
        for container, content in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
