"""Branches on how many rows a model has selected, such as `if not len(boxes): return` or `if mask.any():`.

Most only skip work that changes nothing. So a trace takes the side for many rows, and a trial with few or none then
shows whether that side serves for both.
"""

import traceback
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fxq._support import internals
from fxq.capture.assertions import is_in_while_loop
from fxq.capture.convert import is_user_file
from fxq.capture.trial import are_same_results, results_of
from fxq.ir.graph import Graph
from fxq.ir.views import Operation

_MANY = 720720 << 10  # a multiple of every small number, so that a test of a remainder does not pass for a limit
_FEW = (0, 1, 4)
_SELECTING = ("argwhere", "index", "masked_select", "nonzero", "nonzero_numpy", "where")
_TESTS = ("eq", "ge", "gt", "isfinite", "isin", "isinf", "isnan", "le", "lt", "ne")

_Threshold = tuple[str, float | None]


def outcome_for_many_rows(test: torch.SymBool | Tensor, frame: FrameType) -> bool | None:
    """None if it does not ask whether there are any rows, or more than some limit."""
    for caller, _ in traceback.walk_stack(frame):
        if not is_user_file(caller.f_code.co_filename):
            break
        if is_in_while_loop(caller):  # which would never end
            return None
    if isinstance(test, Tensor):
        return _outcome_for_full_mask(internals.traced_node(test))
    if internals.statically_known_true(test) or internals.statically_known_true(torch.sym_not(test)):
        return None
    none, many = (internals.outcome_with_rows(test, rows) for rows in (0, _MANY))
    return None if none == many else many


def _outcome_for_full_mask(node: fx.Node | None) -> bool | None:
    """Of `mask.any()`, `mask.sum()`, or that beside zero."""
    if node is None:
        return None
    name, sources = internals.operator_name(node.target), node.all_input_nodes
    if name in ("any", "sum"):
        return True if sources[0].meta["val"].dtype == torch.bool else None
    if name in ("eq", "gt", "ne") and node.args[1] == 0 and _outcome_for_full_mask(sources[0]):
        return name != "eq"
    return None


def holds_with_few_rows(model: nn.Module, graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """Whether the graph equals the model on these inputs, also where any one threshold lets few rows pass, or none."""
    selections = {op.name for op in graph.operations.values() if _selects(op)}
    run, seen = _Run(graph._compiled()), _Starving(None, 0)

    def agree(mode: _Starving) -> bool:
        with mode:
            if (expected := results_of(model, graph._signature, inputs)) is None:
                return True
            try:
                actual = run.run(*(tensor.to(graph.device) for tensor in inputs))
            except (RuntimeError, IndexError, ValueError):
                return False
        return are_same_results(model, expected, actual)

    if not selections or not agree(seen):
        return False
    trials = (_Starving(threshold, rows) for threshold in seen.thresholds for rows in _FEW)
    return all(map(agree, trials)) and selections <= run.emptied


def _selects(op: Operation) -> bool:
    """Whether it picks rows by a mask."""
    reads_mask = op.type != "index" or any(value.is_tensor and value.dtype == torch.bool for value in op.inputs[1:])
    is_sized_by_data = any(value.is_tensor and None in value.shape for value in op.outputs)
    return op.type in _SELECTING and reads_mask and is_sized_by_data and (op.type != "where" or len(op.inputs) == 1)


class _Run(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.emptied: set[str] = set()

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if any(isinstance(leaf, Tensor) and not leaf.numel() for leaf in internals.tree_leaves(result)):
            self.emptied.add(node.name)
        return result


class _Starving(TorchFunctionMode):
    """Lets only the first `rows` elements pass one threshold, in a model's code and in its graph alike.

    Attributes:
        thresholds: those that it has met. Tests against integers, as for each class, count as one.
    """

    def __init__(self, threshold: _Threshold | None, rows: int) -> None:
        super().__init__()
        self._threshold, self._rows = threshold, rows
        self.thresholds: dict[_Threshold, None] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").partition(".")[0].strip("_")
        if name not in _TESTS or not isinstance(result, Tensor) or not result.dim():
            return result
        self.thresholds[threshold := (name, args[-1] if isinstance(args[-1], float) else None)] = None
        if threshold != self._threshold:
            return result
        return result & (result.flatten().cumsum(0).view(result.shape) <= self._rows)
