"""Computing one value of a graph with a cache, such as its mask, for inputs of any size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxq.execution.executor import Values
from fxq.ir.views import Variable


def sources_of(variable: Variable) -> set[str]:
    """The inputs whose values, and not only their sizes, it depends on. A layer counts as "weights"."""
    found, seen, waiting = set(), set(), [variable]
    while waiting:
        if (source := waiting.pop()) not in seen and not source.is_constant:
            seen.add(source)
            if (op := source.producer) is None or op.type.startswith("fxq."):
                found.add("weights" if op else source.name)
            elif op.type != "sym_size":
                waiting += op.inputs
    return found


def value_for(variable: Variable, past: int, length: int, given: Mapping[str, Tensor] | None = None) -> Tensor:
    """For one sequence without padding, apart from what is `given`. The inputs that only have a size take no memory."""
    graph: Any = variable.graph
    sizes = {
        "batch_size": 1,
        "sequence_length": length,
        "past_sequence_length": past,
        "total_sequence_length": past + length,
    }
    given, values = {"position_ids": torch.arange(past, past + length)[None], **(given or {})}, Values()
    for source, described in zip(graph.inputs.values(), graph._signature.inputs, strict=True):
        shape = [sizes.get(described.axes.get(axis, ""), size) for axis, size in enumerate(described.shape)]
        values[source] = given.get(described.name, torch.ones((), dtype=described.dtype).expand(shape))
    for op in filter(None, (*variable.upstream(), variable.producer)):
        args, kwargs = op._call(values.__getitem__)
        values.update(op._results(op._operator(*args, **kwargs)))
    return values[variable]
