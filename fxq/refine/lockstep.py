"""Running a graph on many feeds at once, a few nodes at a time, so that a layer can change before the next one runs."""

import copy
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import fx, nn

from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, full_precision
from fxq.ir import wiring
from fxq.ir.graph import Graph

Values = dict[fx.Node, Any]


class Lockstep:
    """Holds, for each feed, only those values that nodes still to run will read."""

    def __init__(self, graph: Graph, feeds: Sequence[Feed], *, quantized: bool) -> None:
        self._runner, self._device = Runner(graph, quantized=quantized, overwrites=False), graph.device
        placeholders = graph.module.graph.find_nodes(op="placeholder")
        self._spent_after: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        steps = [*steps_of(graph), graph.module.graph.output_node()]
        for value, reader in {value: node for node in steps for value in node.all_input_nodes}.items():
            self._spent_after[reader].append(value)
        self.feeds = [feed.to(self._device) for feed in feeds]
        self.values: list[Values] = [dict(zip(placeholders, feed.inputs, strict=True)) for feed in self.feeds]

    def fork(self, quantized: Set[nn.Module]) -> "Lockstep":
        """Goes on from here by itself, with only these quantizers acting."""
        twin = copy.copy(self)
        twin._runner, twin.values = copy.copy(self._runner), [dict(values) for values in self.values]
        twin._runner.quantized = quantized
        return twin

    def advance(self, nodes: Sequence[fx.Node]) -> None:
        """Run `nodes`, which must be the next in the order of `steps_of`."""
        with torch.no_grad(), full_precision(self._device):
            for values in self.values:
                self._runner.env = values
                for node in nodes:
                    values[node] = self._runner.run_node(node)
                    for spent in self._spent_after[node]:
                        del values[spent]
        self._runner.env = {}


def steps_of(graph: Graph) -> list[fx.Node]:
    """The nodes to run, in order. Weights and their quantizers come as late as they can, just before their layer."""
    steps: dict[fx.Node, None] = {}
    for node in graph.module.graph.nodes:
        if node.op != "placeholder" and not _is_stored(node):
            stored = wiring.reachable(node, lambda reader: filter(_is_stored, reader.all_input_nodes))
            steps |= dict.fromkeys([*sorted(stored), node])
    return [node for node in steps if node.op != "output"]


def _is_stored(node: fx.Node) -> bool:
    return node.meta.get("constant") or (node.op == "call_module" and node.all_input_nodes[0].meta["constant"])
