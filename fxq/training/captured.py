"""A model that came as a graph or a program has no Python of its own. This stands in for it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.training.unfolded import Unfolded


class Captured(nn.Module):
    """Holds the graph's tensors under the user's paths. Its own mode is that of all its BatchNorms."""

    def __init__(self, graph: Graph, paths: Mapping[str, str]) -> None:
        super().__init__()
        self._homes = {name: (self, path) for name, path in paths.items()}
        for name, path in paths.items():
            storage.put(self, path, graph.variables[name].value)
        self._signature = graph._signature
        # Without `**kwargs`, or the transformers Trainer would take the model to scale its loss by itself.
        self.forward = functools.partial(Captured.forward, self)  # type: ignore[method-assign]
        parameters = dataclasses.replace(graph._signature.parameters, more_keywords=False)
        self.forward.__signature__ = parameters.as_python()  # type: ignore[attr-defined]

    def attach(self, unfolded: Unfolded) -> None:
        ends = list(unfolded.graph.inputs.values()), list(unfolded.graph.outputs.values())
        stand_ins = {torch.ops.aten.batch_norm.default: self._batch_norm}
        self._formula = unfolded.formula(*ends, (unfolded.homes | self._homes).get, stand_ins)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._signature.call(self._formula, args, kwargs)

    def _batch_norm(self, *args: Any) -> Tensor:
        return torch.batch_norm(*args[:5], args[5] or self.training, *args[6:])  # type: ignore[call-arg]
