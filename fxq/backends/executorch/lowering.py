"""From a quantized graph to the bytes of its file."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from fxq._support import internals
from fxq.backends.executorch.description import METHOD, Description
from fxq.backends.executorch.partitioning import partitioned
from fxq.backends.executorch.program import ORIGIN, as_module
from fxq.backends.executorch.session import library, runtime
from fxq.backends.executorch.sizes import default_bounds, fixed_axes, with_bounds
from fxq.capture.exporting import quiet_exporting
from fxq.errors import FxqError, ShapeWarning, SpeedWarning, first_line, some, warn
from fxq.ir.graph import Graph
from fxq.ir.plan import Plan
from fxq.ir.signature import Signature

_PRODUCTS = ("addmm", "bmm", "convolution", "linear", "mm")


def lowered(graph: Graph, plan: Plan[Any], sizes: Mapping[str, int], bounds: Mapping[str, int]) -> bytes:
    """Dynamic axes that are not in `sizes` stay so where they can, up to `bounds` or to bounds of their own."""
    exir = library("exir")
    graph._signature.with_sizes(sizes).check_sizes(bounds)
    sizes = {**sizes, **{name: 1 for name, bound in bounds.items() if bound == 1}}
    signature = graph._signature.with_sizes(sizes)
    bounds = {name: bounds.get(name, default) for name, default in default_bounds(signature).items()}
    try:
        with quiet_exporting():
            program = partitioned(_exported(as_module(graph, plan, signature), signature, bounds))
            inside, outside = _operators(program.graph_module)
            _check_kernels(outside)
            fixed = fixed_axes(program, signature)
            bounds = {name: bound for name, bound in bounds.items() if name not in fixed}
            description = Description(sizes | fixed, bounds, *_counts(inside), _by_type(outside))
            methods = {METHOD: json.dumps(dataclasses.asdict(description))}
            config = exir.EdgeCompileConfig(_check_ir_validity=False)
            file = exir.EdgeProgramManager(program, methods, config).to_executorch().buffer
    except FxqError:
        raise
    except Exception as error:
        raise _refusal(first_line(error), internals.nodes_at_fault(error)) from error
    if fixed:
        warn(f"ExecuTorch cannot keep every axis of this model dynamic. The file has sizes={fixed}.", ShapeWarning)
    if slow := _origins(node for node in outside if _type(node) in _PRODUCTS):
        warn(f"XNNPACK does not take {some(slow)}. That will run on portable kernels, and very slowly.", SpeedWarning)
    return file


def _exported(module: fx.GraphModule, signature: Signature, bounds: Mapping[str, int]) -> ExportedProgram:
    """A dynamic axis has at least 2 in the example, or tracing would fix it."""
    inputs = with_bounds(signature, bounds).inputs
    shapes = [[max(2, size) if axis in spec.axes else size for axis, size in enumerate(spec.shape)] for spec in inputs]
    examples = tuple(torch.zeros(shape, dtype=spec.dtype) for spec, shape in zip(inputs, shapes, strict=True))
    dynamic = [{axis: Dim.AUTO(max=bounds[name]) for axis, name in spec.axes.items()} for spec in inputs]
    return torch.export.export(module, examples, dynamic_shapes=dynamic, strict=False)


def _operators(module: fx.GraphModule) -> tuple[list[fx.Node], list[fx.Node]]:
    """Those on tensors, inside the delegate and outside it."""
    parts: list[Any] = [part.original_module for part in module.modules() if hasattr(part, "original_module")]
    bodies = [body for body in module.modules() if isinstance(body, fx.GraphModule)]
    inside, outside = ([node for each in side for node in each.graph.nodes if _type(node)] for side in (parts, bodies))
    return inside, outside


def _check_kernels(outside: list[fx.Node]) -> None:
    present = {name.partition(".")[0] for name in runtime().operator_registry.operator_names}
    if lacking := [node for node in outside if _schema_name(node) not in present]:
        raise _refusal(f"it has no kernel for {some(map(_type, lacking))}", lacking)


def _counts(inside: list[fx.Node]) -> tuple[dict[str, int], dict[str, int]]:
    """The operators on integers, and the products in float."""

    def is_integer(node: fx.Node) -> bool:
        reads_codes = any(_type(source).startswith("dequantize") for source in node.all_input_nodes)
        return reads_codes and (_type(node) in _PRODUCTS or all(_type(n) == "quantize_per_tensor" for n in node.users))

    computing = [node for node in inside if "quantize" not in _type(node)]
    floating = (node for node in computing if _type(node) in _PRODUCTS and not is_integer(node))
    return _by_type(filter(is_integer, computing)), _by_type(floating)


def _by_type(nodes: Iterable[fx.Node]) -> dict[str, int]:
    return dict(Counter(map(_type, nodes)).most_common())


def _schema_name(node: fx.Node) -> str:
    """Empty for what is no operator on tensors, such as the call of a delegate."""
    schema, result = getattr(node.target, "_schema", None), node.meta.get("val")
    return schema.name if schema and isinstance(result, torch.Tensor | tuple | list) else ""


def _type(node: fx.Node) -> str:
    return _schema_name(node).partition("::")[2].lstrip("_").removeprefix("native_").removesuffix("_copy")


def _origins(nodes: Iterable[fx.Node]) -> list[str]:
    return [origin for node in nodes if (origin := node.meta.get("custom", {}).get(ORIGIN))]


def _refusal(cause: str, nodes: Iterable[fx.Node]) -> FxqError:
    because = next((f", because of {origin}" for origin in _origins(nodes)), "")
    return FxqError(
        f"The model cannot be written for ExecuTorch{because}: {cause}. Use other operators there, fix the dynamic "
        "axes with sizes=, or quantize the parts around it with submodules=[...]."
    )
