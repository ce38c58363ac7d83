"""The captures that a trainable model runs, one for each way of calling it."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from fxq.capture.tracing import Model, unwrapped
from fxq.errors import FxqError
from fxq.ir import storage
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.rewrite import batch_norm
from fxq.rewrite.engine import normalize_for_training
from fxq.training.transplant import Transplant


class Variant(NamedTuple):
    training: bool = False
    labelled: bool = False
    updates_norms: bool = False


def build_variants(
    transplant: Transplant, capture: Callable[[bool, bool], Graph], *, labelled: bool, updates_norms: bool
) -> dict[Variant, Graph]:
    """`capture` takes whether the model trains, and whether it is given labels."""
    variants = {}
    for training, with_labels in itertools.product((False, True), {False, labelled}):
        captured = capture(training, with_labels)
        compute_in_float32(captured)
        for updates in {False, updates_norms and training}:
            graph = variants[Variant(training, with_labels, updates)] = captured._fork()
            normalize_for_training(graph, batch_norm.FUSION_UNDONE if updates else batch_norm.FUSION)
            if (missed := transplant.give_to(graph)) and not training:
                raise FxqError(
                    f"Cannot train {missed[0]}: its weight is not as calibrated. Keep it float with overrides."
                )
            graph._notes = [f"In train mode, {where} is left out or stays float." for where in missed]
            for norm in graph.operations.values() if updates else ():
                if norm.type == "batch_norm":
                    norm._set_arguments({"training": True}, infer=False)  # which would refuse an example of one sample
    return variants


def user_paths(model: Model) -> Mapping[str, str]:
    """For each name that capture may give one of the model's tensors, the first path of that tensor."""
    if not isinstance(model, nn.Module):
        named = list(model.state_dict.items())
    else:
        owner = model.module if isinstance(model, Graph) else unwrapped(model)
        named = [*owner.named_parameters(remove_duplicate=False), *owner.named_buffers(remove_duplicate=False)]
    first: dict[int, str] = {}
    safe = ((storage.free_path(nn.Module(), path), tensor) for path, tensor in named)
    return {path: first.setdefault(id(tensor), path) for path, tensor in safe}
