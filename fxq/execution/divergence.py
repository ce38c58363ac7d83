"""Where a runtime and the simulation part.

A value that rounds the other way spreads through all later layers, so outputs alone cannot tell chance from a fault.
Here the simulation is given the runtime's own values as it goes, and each stretch is judged by itself.
"""

import functools
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from fxq.execution.batches import Batch
from fxq.execution.executor import Executor
from fxq.ir.graph import Graph
from fxq.ir.layers import layer_of, unquantized
from fxq.ir.views import Operation, Variable
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

# Sums in another order move a few values across a rounding boundary. A wrong kernel or scale moves many.
_MOST_MOVED_SHARE = 0.1
_TIE = 0.501  # of a step
_SAME_DB, _FLOAT32_DB = 40.0, 100.0
# ONNX leaves open, or PyTorch does, which of several equal values these pick.
_BREAKS_TIES = frozenset({
    "argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "mode", "nms", "sort", "topk",
})  # fmt: skip
_ROUNDS = frozenset({"ceil", "floor", "fmod", "remainder", "round", "sign", "trunc"})


def first_divergence(
    graph: Graph,
    batch: Batch,
    actual: Mapping[Variable, Tensor],
    steps: Mapping[Variable, float],
    acting: bool | Set[nn.Module],
    unjudged: Set[Variable],
) -> Variable | None:
    """Among the runtime's `actual` values. `steps` are the scales of the quantized ones."""
    parted = list[Variable]()

    def checked(op: Operation, *args: Any, **kwargs: Any) -> Any:
        acts = not op.quantizer or acting is True
        result, replaced = op._operator(*args, **kwargs) if acts else args[0], []
        for variable, simulated in op._results(result).items():
            if variable in actual and variable.is_tensor:
                computed, step = actual[variable].to(simulated.device), steps.get(variable)
                if step is not None and simulated.shape == computed.shape:
                    # One grid may lie halfway between the points of the next, as after a hard sigmoid.
                    simulated = computed.where((computed - args[0]).abs() <= _TIE * step, simulated)
                if variable not in unjudged and _differs(variable, simulated, computed, batch.at(variable), step):
                    parted.append(variable)
                elif simulated.shape == computed.shape or op.type in _BREAKS_TIES:
                    simulated = computed.to(simulated.dtype)
            replaced.append(simulated)
        return replaced if isinstance(result, tuple | list) else replaced[0]

    producers = (variable.producer for variable in actual)
    stand_ins = {op: functools.partial(checked, op) for op in producers if op and not op.subgraphs}
    Executor(graph, quantized=acting, stand_ins=stand_ins)(batch)
    return parted[0] if parted else None


def after_jumps(graph: Graph) -> set[Variable]:
    """Values that may rightly be far from the runtime's, though the codes before them are the same.

    A tie or a threshold lies in between, as before the rows that top-k picks.
    """
    inexact, found = _inexact(graph), set[Variable]()
    for op in graph.operations.values():
        follows = any(variable in found and not _is_replaced(variable) for variable in op.inputs)
        found.update(result for result in op.outputs if follows or (result in inexact and _jumps(op, result)))
    return found


def after_choices(graph: Graph) -> set[Variable]:
    """Values that depend on which rows top-k, NMS or a threshold picks."""
    jumping = (value for value in _inexact(graph) if value.producer and _jumps(value.producer, value))
    picks = (value for value in jumping if value.producer.type in _BREAKS_TIES)  # type: ignore[union-attr]
    return _derived(graph, {*picks, *(value for value in graph.variables.values() if None in value.shape)})


def _inexact(graph: Graph) -> set[Variable]:
    """All but what is computed from sizes and integer inputs alone, such as positions."""
    sources = (*graph.inputs.values(), *(op.output for op in graph.operations.values() if op.quantizer))
    return _derived(graph, {variable for variable in sources if variable.dtype.is_floating_point})


def _derived(graph: Graph, sources: Set[Variable]) -> set[Variable]:
    found = set(sources)
    for op in graph.operations.values():
        found.update(() if op.type == "sym_size" or found.isdisjoint(op.inputs) else op.outputs)
    return found


def _is_replaced(variable: Variable) -> bool:
    """Whether the simulation always goes on from the runtime's value."""
    node = variable.producer
    return node is not None and isinstance(node.quantizer, ActivationQuantizer) and None not in variable.shape


def _jumps(op: Operation, result: Variable) -> bool:
    """Whether a tiny change of the inputs may change `result` by much."""
    if op.type in _ROUNDS or isinstance(op.quantizer, DynamicQuantizer):
        return True
    decides = op.type in _BREAKS_TIES or any(value.is_tensor and value.dtype.is_floating_point for value in op.inputs)
    return decides and result.is_tensor and not result.dtype.is_floating_point


def _differs(variable: Variable, simulated: Tensor, actual: Tensor, batch: Batch, step: float | None) -> bool:
    if simulated.shape != actual.shape:
        return None not in variable.shape  # or else a value near a threshold may have decided
    if not simulated.numel():
        return False
    if not simulated.is_floating_point():
        return variable.producer.type not in _BREAKS_TIES and bool((simulated != actual).any())  # type: ignore[union-attr]
    simulated, actual = (batch.to(values.device).without_padding(values) for values in (simulated, actual))
    if step is None:
        return not _agree(simulated, actual, _SAME_DB)
    # A float format's steps grow with the value, and at 16 bits float32 itself moves values by a step.
    tolerance = (simulated.abs() * 1e-3).clamp(min=max(step / 2, float(simulated.abs().amax()) / 2000))
    moved = int(((simulated - actual).abs() > tolerance).sum())
    return moved > max(_MOST_MOVED_SHARE * simulated.numel(), 1) and _readers_can_tell(variable, simulated, actual)


def _readers_can_tell(variable: Variable, one: Tensor, other: Tensor) -> bool:
    """Not if the codes hold only float32's own rounding, which is all that centring leaves of a constant."""

    def result(reader: Operation, values: Tensor) -> Tensor:
        args, kwargs = reader._call(lambda operand: values if operand == variable else unquantized(operand).value)
        return reader._operator(*args, **kwargs)

    return variable.is_output or any(
        not (layer_of(reader) and _agree(result(reader, one), result(reader, other), _FLOAT32_DB))
        for reader in variable.consumers
    )


def _agree(simulated: Tensor, actual: Tensor, least_db: float) -> bool:
    simulated, actual = simulated.cpu().double(), actual.cpu().double()
    is_finite = simulated.isfinite()
    noise, power = (values.where(is_finite, 0).square().mean() for values in (simulated - actual, simulated))
    # The floor is for a result that is itself only the rounding error of a difference.
    allowed = power * 10 ** (-least_db / 10) + torch.finfo(torch.float32).eps ** 2
    return bool(noise <= allowed) and not bool((simulated.isinf() & actual.isnan()).any())
