"""From a quantized model to one that runs on integers in PyTorch."""

import torch
from torch import nn

from fxq.backends.pytorch import BACKEND, models
from fxq.backends.pytorch.layers import UNPACKED
from fxq.capture.skeleton import Skeleton
from fxq.errors import SpeedWarning, first_line, some, warn
from fxq.execution.executor import Executor, release_weights
from fxq.execution.meter import sqnr_between
from fxq.execution.probes import first_probes
from fxq.ir.graph import Graph
from fxq.modules.replacing import MisfitError

_MARGIN_DB, _SAME_DB = 3.0, 35.0


@torch.no_grad()
def convert(graph: Graph, skeleton: Skeleton | None) -> nn.Module:
    graph._check_has_values()
    plan, model = BACKEND.match(graph), None
    has_requantizers = any(choice.requantizes for choice in (graph.plan or {}).values())
    if skeleton and (skeleton.generation is not None or not has_requantizers):  # else the graph is the faster
        try:
            model = _checked(models.converted(graph, plan, skeleton, keeps_code=True), graph)
        except MisfitError as misfit:
            warn(
                "The converted model runs its captured graph, so it takes only the captured arguments, and no cache: "
                f"{misfit}. With scheme='w8' or effort='fast' it may keep its own code.",
                UserWarning,
            )
    model = model or models.converted(graph, plan, skeleton)
    if skeleton:
        model.config.dtype = dtype = getattr(torch, skeleton.dtype)
        for parameter in model.parameters():  # buffers, such as rotary rates, need their precision
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    if unpacked := models.layers_by_kernel(model).get(UNPACKED):
        warn(
            f"No integer kernel on this device serves {some(unpacked)}. Such a layer is {UNPACKED}, "
            "which saves memory but no time.",
            SpeedWarning,
        )
    return model


def _checked(model: nn.Module, graph: Graph) -> nn.Module:
    """`model`, if it is about as near to float as the simulation is."""
    feed, simulation = next(first_probes(graph)).to(graph.device), Executor(graph, quantized=True)
    try:
        actual = models.run(model, graph._signature, feed.inputs)
    except Exception as error:
        raise MisfitError(f"its own code fails with {first_line(error)}") from error
    wanted, simulated = Executor(graph)(feed), simulation(feed)
    release_weights(simulation.steps)
    expected, found = (sqnr_between(graph, wanted, outputs, feed) for outputs in (simulated, actual))
    if not found >= min(expected - _MARGIN_DB, _SAME_DB):  # NaN too
        raise MisfitError(f"in its own code it has {found:.1f} dB, where {expected:.1f} are simulated")
    return model
