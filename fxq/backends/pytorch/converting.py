"""From a quantized model to one that runs on integers in PyTorch."""

import functools

import torch
from torch import nn

from fxq.backends.pytorch import models
from fxq.backends.pytorch.layers import UNPACKED
from fxq.capture.skeleton import Skeleton
from fxq.errors import SpeedWarning, first_line, some, warn
from fxq.execution.comparing import compare
from fxq.execution.executor import Executor, release_weights
from fxq.execution.probes import first_probes
from fxq.ir.graph import Graph
from fxq.modules.replacing import MisfitError

_EXACT_DB = 38.0  # beyond this, the bfloat16 inputs of some kernels decide


@torch.no_grad()
def convert(graph: Graph, skeleton: Skeleton | None) -> nn.Module:
    graph._check_has_values()
    model = None
    has_requantizers = any(choice.requantizes for choice in (graph.plan or {}).values())
    if skeleton and (skeleton.generation is not None or not has_requantizers):  # else the graph is the faster
        try:
            model = _checked(models.converted(graph, skeleton, keeps_code=True), graph)
        except MisfitError as misfit:
            warn(
                "The converted model runs its captured graph, so it takes only the captured arguments, and no cache: "
                f"{misfit}. With scheme='w8' or effort='fast' it may keep its own code.",
                UserWarning,
            )
    model = model or models.converted(graph, skeleton)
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
    batch, simulation = next(first_probes(graph)).to(graph.device), Executor(graph, quantized=True)
    try:
        found = compare(graph, functools.partial(models.run, model, graph._signature), [batch], [simulation(batch)])
    except Exception as error:
        raise MisfitError(f"its own code fails with {first_line(error)}") from error
    finally:
        release_weights(simulation.steps)
    if found.is_worse(_EXACT_DB):
        raise MisfitError(f"in its own code it has {found.sqnr:.1f} dB, where {found.predicted:.1f} are simulated")
    return model
