"""Linear layers that read the same values, such as attention's three, become one product."""

import itertools
import operator
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import fx

from fxq.backends.pytorch.layers import IntegerLinear, Source, WeightHolder
from fxq.backends.pytorch.packing import PackedWeight


def join_siblings(module: fx.GraphModule) -> dict[PackedWeight, Source]:
    """Returns where their weights went. Each column is summed as before, so no bit of the result changes."""
    holders = Counter(inner.packed for inner in module.modules() if isinstance(inner, WeightHolder))
    families = defaultdict[object, dict[fx.Node, IntegerLinear]](dict)
    for node in module.graph.nodes:
        layer = module.get_submodule(node.target) if node.op == "call_module" else None
        if isinstance(layer, IntegerLinear) and layer.runs_on_int8:
            weight, suits_cuda = layer.packed, not layer.out_features % 8
            if holders[weight] == 1 and weight.scale.numel() == layer.out_features:
                families[node.args[0], weight.format, layer.bias is None, suits_cuda][node] = layer
    joined = dict[PackedWeight, Source]()
    for family in (family for family in families.values() if len(family) > 1):
        weights = [layer.packed for layer in family.values()]
        ends = itertools.pairwise(itertools.accumulate((weight.shape[0] for weight in weights), initial=0))
        joined |= {weight: Source(weights[0], slice(*rows)) for weight, rows in zip(weights, ends, strict=True)}
        _join(module, family)
    return joined


def _join(module: fx.GraphModule, family: dict[fx.Node, IntegerLinear]) -> None:
    (first, *others), layers = family, list(family.values())
    widths = [layer.out_features for layer in layers]
    _stack(layers, "bias")
    _stack([layer.packed for layer in layers], "codes", "scale", "zero_point")
    layers[0].packed.shape = sum(widths), layers[0].in_features
    with module.graph.inserting_before(first):
        parts = module.graph.call_function(torch.split, (module.graph.node_copy(first), widths, -1))
        for index, node in enumerate(family):
            node.replace_all_uses_with(module.graph.call_function(operator.getitem, (parts, index)))
    for node in family:
        module.graph.erase_node(node)
    for node in others:
        module.delete_submodule(str(node.target))


def _stack(owners: list[Any], *names: str) -> None:
    """The first takes the rows of all."""
    for name in names:
        if getattr(owners[0], name) is not None:
            setattr(owners[0], name, torch.cat([getattr(owner, name) for owner in owners]))
