"""PyTorch's ONNX exporter, without its second trace where that would change nothing.

The exporter traces a program again in order to decompose what it cannot translate, and to remove mutation. That is half
its time. A graph has no mutation, and most have nothing to decompose.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.traceback import annotate, preserve_node_meta

from fxq._support import internals
from fxq._support.internals import OpOverload
from fxq._support.result_shapes import RESULT_SHAPES
from fxq.capture.exporting import export, quiet_tracing
from fxq.errors import FxqError, first_line
from fxq.ir import operators
from fxq.ir.attention import attention
from fxq.ir.linear_attention import linear_attention
from fxq.ir.queries import locate
from fxq.ir.signature import Input
from fxq.ir.views import Operation
from fxq.onnx.exporter_patches import exporting_quickly
from fxq.onnx.linear_attention import linear_attention_scan
from fxq.onnx.operators import CORRECTIONS, corrected
from fxq.onnx.size_arithmetic import TRANSLATIONS, round_sizes_in_float64

_aten = torch.ops.aten
_ORIGIN = "fxq_origin"


def _flatten(values: Tensor, start: int, end: int) -> Tensor:
    sizes = list(values.shape) or [1]
    start, stop = start % len(sizes), end % len(sizes) + 1
    return values.reshape(*sizes[:start], math.prod(sizes[start:stop]), *sizes[stop:])


def _diff(values: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    values = torch.cat([part for part in (prepend, values, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = _aten.slice.Tensor(values, dim, 1), _aten.slice.Tensor(values, dim, 0, -1)
        values = later != earlier if values.dtype == torch.bool else later - earlier
    return values


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Of stacks of matrices. To find its shape, `matmul` would trace six operators."""
    shape = *torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]
    return torch.onnx.ops.symbolic("MatMul", [left, right], dtype=left.dtype, shape=shape)


# Common operators, as the second trace would spell them, and attention.
_SHORTCUTS: dict[Any, Callable[..., Tensor]] = {
    _aten.__and__.Tensor: torch.bitwise_and,
    _aten.__or__.Tensor: torch.bitwise_or,
    _aten.diff.default: _diff,
    _aten.flatten.using_ints: _flatten,
    _aten.scaled_dot_product_attention.default: functools.partial(attention, product=_product),
    _aten.to.dtype: lambda values, dtype, *_: _aten._to_copy.default(values, dtype=dtype),
}
# What to trace in place of an operator.
SPELLINGS = _SHORTCUTS | {target: corrected(target, _SHORTCUTS.get(target)) for target in CORRECTIONS}


def spell(op: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], spelling: Any = None) -> Any:
    """Trace `op` on these arguments, such that a refusal of what it becomes can name it."""
    try:
        with preserve_node_meta(), annotate({_ORIGIN: locate(op)}):
            return (spelling or SPELLINGS.get(op._operator, op._operator))(*args, **kwargs)
    except Exception as error:
        raise _refusal(error, locate(op)) from error


def translate(module: nn.Module, inputs: Sequence[Input], opset: int) -> ir.Model:
    examples = [torch.empty(described.shape, dtype=described.dtype) for described in inputs]
    translations = TRANSLATIONS | {target: custom.onnx for target, custom in operators.CUSTOM.items() if custom.onnx}
    translations[linear_attention] = linear_attention_scan
    try:
        with quiet_tracing(), exporting_quickly():
            program = export(module, examples, [described.axes for described in inputs])
            program.run_decompositions = functools.partial(_final, program)
            result = torch.onnx.export(
                program, opset_version=opset, custom_translation_table=translations, optimize=False, verbose=False
            )
    except FxqError:
        raise
    except Exception as error:
        origins = (node.meta.get("custom", {}).get(_ORIGIN) for node in internals.nodes_at_fault(error))
        raise _refusal(error, next(filter(None, origins), None)) from error
    assert result is not None
    return result.model


def _refusal(cause: BaseException, origin: str | None) -> FxqError:
    while cause.__cause__:
        cause = cause.__cause__
    return FxqError(
        f"The model cannot be written as ONNX{f', because of {origin}' if origin else ''}: {first_line(cause)}. Use "
        "other operators there, or wrap it in one of your own and give that a translation with fxq.register_operator."
    )


def _final(program: ExportedProgram, table: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    round_sizes_in_float64((decomposed := _decomposed(program, table)).graph)
    return decomposed


def _decomposed(program: ExportedProgram, table: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    targets = {node.target for node in program.graph.nodes if node.op in ("call_function", "get_attr")}
    if all(_survives(target, table) for target in targets):
        return program
    # These have no decomposition while axes are kept dynamic.
    table = {**table, **dict.fromkeys(table.keys() & RESULT_SHAPES.keys(), _kept)}
    # Operators that need a correction also turn up in subgraphs, and in the decompositions of others.
    corrections = {
        target: corrected(target, table.get(target, _kept)) for target in CORRECTIONS if isinstance(target, OpOverload)
    }
    decomposed = ExportedProgram.run_decompositions(program, {**table, **corrections})
    _pass_origins_to_subgraphs(decomposed.graph_module)
    return decomposed


def _pass_origins_to_subgraphs(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := getattr(module, node.target, None), fx.GraphModule):
            for inner, caller in itertools.product(body.graph.nodes, node.users):
                inner.meta["custom"] = caller.meta.get("custom", {})
            _pass_origins_to_subgraphs(body)


def _kept(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def _survives(target: Any, table: Mapping[Any, Callable[..., Any]]) -> bool:
    """Whether the second trace would hand this operator to the same translation."""
    if not isinstance(target, OpOverload):
        return getattr(target, "__module__", "") in ("_operator", "math", "torch")  # arithmetic on sizes
    if target in table or internals.schema_of(target).is_mutable or operators.type_name(target) in operators.RECURRENT:
        return False
    if torch.Tag.maybe_aliasing_or_mutating in target.tags:
        return False
    # An operator that only may return a view is always decomposed. Reshape then becomes the same node.
    is_composite = target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return not (is_composite and internals.may_return_view(target)) or target is _aten.reshape.default
