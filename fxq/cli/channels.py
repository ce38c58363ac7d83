"""Finding out by trial whether a model takes images in colour or in grey."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxq._support.internals import tree_leaves, tree_map_only
from fxq.capture.batches import Binder
from fxq.capture.exporting import in_mode
from fxq.capture.tracing import Model, device_of


def takes_grey(model: Model, bind: Binder, batch_in: Callable[[str], Any], images: int) -> bool:
    """`batch_in` gives a batch of so many `images`, in one of Pillow's modes.

    A model that flattens its input may run on colour too, but then gives three rows for each image.
    """
    if (in_colour := _rows(model, bind, batch_in, "RGB")) == images:
        return False
    in_grey = _rows(model, bind, batch_in, "L")
    return in_grey is not None and (in_colour is None or in_colour == 3 * in_grey > 0)


def _rows(model: Model, bind: Binder, batch_in: Callable[[str], Any], mode: str) -> int | None:
    """Of the model's first output. None if it does not run."""
    module = model.module() if isinstance(model, ExportedProgram) else model
    try:
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(device_of(module)), bind(batch_in(mode)))
        args, kwargs = bind.parameters.unbind(arguments)
        with torch.no_grad(), in_mode(module):
            buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}  # it may write to them
            result = torch.func.functional_call(module, buffers, tuple(args), kwargs)
    except Exception:  # the user's code. If it fails both ways, the real run says why
        return None
    return next((len(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.dim()), 0)
