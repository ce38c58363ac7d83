"""Giving a plan to the graph of a file from before version 5, whose quantizers alone show the formats."""

from collections.abc import Mapping
from typing import Any

from fxq.ir.graph import Graph
from fxq.ir.plan import Choice, Plan, Quantization, Transform
from fxq.planning.backend import Backend
from fxq.planning.matching import Quantizers

_MARKED = {
    "aten.mul.Tensor": Transform(("scale",), "before"),
    "aten.sub.Tensor": Transform(("shift",), "before"),
    "aten.matmul.default": Transform(("rotation",), "before"),
}


def earlier_plan(graph: Graph, description: Mapping[str, Any], backend: Backend) -> Plan[Backend]:
    nodes = list(zip(description["nodes"], graph.module.graph.nodes, strict=True))
    graph._transforms = {node.name: found for entry, node in nodes if (found := _earlier_transform(entry))}
    if "plan" not in description:  # versions 1 and 2 kept only why an operation was float
        reasons = {node.name: entry["meta"].get("float_reason") for entry, node in nodes}
        pinned = {name: Choice((name,), reason=reason, pinned=True) for name, reason in reasons.items() if reason}
        return backend._revised(graph, Plan(backend, pinned))
    names, tensors, choices = {entry["name"]: node.name for entry, node in nodes}, Quantizers(), {}
    for saved in description["plan"]["choices"]:
        group = tuple(names[name] for name in saved["operations"])
        for op in map(graph.operations.__getitem__, group):
            choices[op.name] = Choice(
                group,
                saved["kernel"],
                saved["reason"],
                saved["requantizes"],
                inputs=tensors.inputs(op),
                output=tensors.written(op) if saved["requantizes"] and op.name == group[-1] else None,
                bias_bits=saved["_bias_bits"],
                saturates=saved["_saturates"],
                writes_nodes=names.get(saved["_written_at"]) == op.name,
                pinned=saved["_is_decided"],
            )
    returned = {name: Quantization.of(output.quantizer) for name, output in graph.outputs.items()}
    outputs = {name: found for name, found in returned.items() if found and graph._has_integer_outputs}
    return Plan(backend, {name: choices[name] for name in graph.operations if name in choices}, outputs)


def _earlier_transform(entry: Mapping[str, Any]) -> Transform | None:
    """Such files marked what stood before a layer, and named what stood after. They do not tell what was folded."""
    if entry["meta"].get("smooths"):
        return _MARKED.get(entry["target"], Transform(("scale",)))  # the rest are the bounds of a ReLU6
    is_named = entry.get("target") == "aten.mul.Tensor" and entry["name"].startswith("shrink")
    return Transform(("scale",), "after") if is_named else None
