"""A transformers model of its own class, with integer layers in place of its float ones."""

from typing import Any

import torch
from torch import nn

from fxq.backends.pytorch.graphs import IntegerModel
from fxq.backends.pytorch.layers import IntegerTable, Packer, Unpack, integer_layer
from fxq.capture.calls import with_forward
from fxq.capture.skeleton import Skeleton
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer


class Integers:
    def __init__(self, pack: Packer) -> None:
        self._pack = pack

    def layer(self, layer: Layer) -> nn.Module | None:
        return integer_layer(layer, self._pack, rounds_input=True)

    def weight(self, layer: Layer) -> nn.Module:
        weight, shares = self._pack(layer)
        return (IntegerTable if layer.kind == "embedding" else Unpack)(weight, shares=shares)


def around_graph(skeleton: Skeleton, graph: Graph, pack: Packer) -> Any:
    """It has the model's class and configuration, and takes the arguments that were captured."""
    model = skeleton.hollow_model()
    tensors = (*model.named_parameters(recurse=False), *model.named_buffers(recurse=False))
    for name, _ in (*model.named_children(), *tensors):
        delattr(model, name)
    model.integer_graph = IntegerModel(graph, pack)
    # transformers reads `dtype` and `device` from a parameter.
    model.placeholder = nn.Parameter(torch.empty(0, device=graph.device), requires_grad=False)
    model.forward = with_forward(model, _run_graph)
    return model


def _run_graph(model: Any, /, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
    result = model.integer_graph(*args, **kwargs)
    return result.to_tuple() if return_dict is False else result
