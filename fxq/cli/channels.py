"""Finding out by trial whether a model takes images in colour or in grey."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from fxq.capture.batches import Binder
from fxq.capture.outcomes import outcome_of
from fxq.capture.tracing import Model, unwrapped


def takes_grey(model: Model, bind: Binder, batch_in: Callable[[str], Any], images: int) -> bool:
    """`batch_in` gives a batch of so many `images`, in one of Pillow's modes.

    A model that flattens its input may run on colour too, but then gives three rows for each image.
    """
    module = model.module() if isinstance(model, ExportedProgram) else unwrapped(model)

    def rows(mode: str) -> int | None:
        """Of the first output. None if the model does not run; if that is so both ways, the real run says why."""
        try:
            arguments = bind(batch_in(mode))
        except Exception:  # preprocessing may insist on its channels too, and the user's may raise anything
            return None
        if (outcome := outcome_of(module, bind.parameters, arguments)) is None:
            return None
        return next((len(tensor) for tensor in outcome.tensors if tensor.dim()), 0)

    if (in_colour := rows("RGB")) == images:
        return False
    in_grey = rows("L")
    return in_grey is not None and (in_colour is None or in_colour == 3 * in_grey > 0)
