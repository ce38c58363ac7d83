"""Finding the arguments that a model reads only while it trains, such as a detector's targets."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fxq.capture.calls import tensors_of
from fxq.capture.outcomes import outcome_of
from fxq.capture.tracing import Model
from fxq.ir.graph import Graph
from fxq.ir.signature import Parameters


def read_only_in_training(model: Model, parameters: Parameters, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    if not isinstance(model, nn.Module) or isinstance(model, Graph):
        return ()
    names = {name for name, value in arguments.items() if tensors_of(value)}
    if len(names) < 2 or not (deployed := outcome_of(model, parameters, arguments)) or deployed.read == names:
        return ()
    trained = outcome_of(model, parameters, arguments, training=True)
    return tuple(name for name in arguments if name in (trained.read if trained else names) - deployed.read)
