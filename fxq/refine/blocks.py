"""Cutting a graph into blocks, such as residual blocks, that can be trained one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from fxq.ir import storage, wiring
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.refine.lockstep import Values, steps_of

_MOST_LAYERS = 8  # where long skip connections leave no narrow place to cut


@dataclass
class Block:
    """Consecutive nodes. `outputs` are the float values that its layers shape and that later nodes read."""

    graph: Graph
    nodes: list[fx.Node] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)

    def own_activation_quantizers(self) -> list[ActivationQuantizer]:
        modules = (storage.get(self.graph.module, node.target) for node in self.nodes if node.op == "call_module")
        return [module for module in dict.fromkeys(modules) if isinstance(module, ActivationQuantizer)]

    def run(self, inputs: Values, stand_ins: Mapping[nn.Module, Callable[..., Tensor]]) -> Values:
        """All values of the block, with some quantizers replaced."""
        values = dict(inputs)
        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            target: Any = storage.get(self.graph.module, node.target) if isinstance(node.target, str) else node.target
            values[node] = target if node.op == "get_attr" else stand_ins.get(target, target)(*args, **kwargs)
        return values


def blocks_of(graph: Graph) -> list[Block]:
    """Cuts fall before a quantized input, where only one value that a layer has shaped is still to be read."""
    layers: dict[fx.Node, list[Layer]] = {}
    for layer in all_layers(graph):
        layers.setdefault(layer.op._node, []).extend([layer] if layer.weight_quantizer else [])
    blocks, shaped = [Block(graph)], set[fx.Node]()
    unread: dict[fx.Node, set[fx.Node]] = {}
    for node in steps_of(graph):
        block, is_late = blocks[-1], not shaped.isdisjoint(node.all_input_nodes)
        may_start = is_late and (node.op == "call_module" or node in layers)
        if may_start and block.layers and (len(unread) == 1 or len(block.layers) >= _MOST_LAYERS):
            block.outputs = list(unread)
            blocks.append(block := Block(graph))
        block.nodes.append(node)
        block.layers += layers.get(node, ())
        for read in node.all_input_nodes:
            unread.get(read, set()).discard(node)
        if (is_late or layers.get(node)) and _holds_floats(node):
            shaped.add(node)
            unread[node] = set(node.users)
        unread = {value: readers for value, readers in unread.items() if readers}
    blocks[-1].outputs = list(unread)
    for block in blocks:
        block.outputs = [node for node in block.outputs if wiring.is_variable(node)]
    return blocks


def _holds_floats(node: fx.Node) -> bool:
    kind = node.meta["type"]
    return isinstance(kind, tuple) or (hasattr(kind, "shape") and kind.dtype.is_floating_point)
