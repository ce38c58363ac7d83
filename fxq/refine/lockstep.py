"""Running a graph on many feeds at once, a few nodes at a time, so that a layer can change before the next one runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, full_precision
from fxq.ir.graph import Graph

Values = dict[fx.Node, Any]


class Lockstep:
    """Holds, for each feed, only those values that nodes still to run will read."""

    def __init__(self, graph: Graph, feeds: Sequence[Feed], *, quantized: bool) -> None:
        self._runner, self._device = Runner(graph, quantized=quantized), graph.device
        placeholders = graph.module.graph.find_nodes(op="placeholder")
        self.feeds = [feed.to(self._device) for feed in feeds]
        self.values: list[Values] = [dict(zip(placeholders, feed.inputs, strict=True)) for feed in self.feeds]

    def advance(self, nodes: Sequence[fx.Node]) -> None:
        """Run `nodes`, which must be the next in the graph's order."""
        with torch.no_grad(), full_precision(self._device):
            for values in self.values:
                self._runner.env = values
                for node in nodes:
                    values[node] = self._runner.run_node(node)
                    for spent in self._runner.user_to_last_uses.get(node, ()):
                        del values[spent]
        self._runner.env = {}


def steps_of(graph: Graph) -> list[fx.Node]:
    return [node for node in graph.module.graph.nodes if node.op not in ("placeholder", "output")]
