"""Leaving outputs out of a graph."""

import dataclasses
from collections.abc import Sequence

from fxq.errors import FxqError, check_choice
from fxq.ir.graph import Graph
from fxq.ir.trees import Tree


def with_outputs(graph: Graph, names: Sequence[str] | None) -> Graph:
    """The graph, or a fork of it that computes only these outputs, and gives them in this order as a dict."""
    if names is None:
        return graph
    if not isinstance(names, list | tuple) or not names:
        raise FxqError(f"outputs is a list of names, such as {list(graph.outputs)[:1]}, not {names!r}.")
    for name in names:
        check_choice("output", name, graph.outputs)
    if (kept := tuple(dict.fromkeys(names))) == tuple(graph.outputs):
        return graph
    fork = graph._fork()
    outputs, result = fork.outputs, Tree("dict", kept, (Tree("leaf"),) * len(kept))
    fork._set_outputs([outputs[name] for name in kept])
    if fork._signature.parameters.image_by_image:
        result = Tree("list", (0,), (result,))
    fork._signature = dataclasses.replace(fork._signature, result=result, output_names=kept)
    fork._erase_unused(outputs.values())
    if plan := fork.plan:
        fork._adopt(
            dataclasses.replace(plan, outputs={name: plan.outputs[name] for name in plan.outputs.keys() & kept})
        )
    return fork
