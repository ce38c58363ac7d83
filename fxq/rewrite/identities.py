"""Operations that do nothing, or whose result nothing reads."""

from collections.abc import Callable

from fxq._support.internals import may_return_view
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule

# What these compute depends on how their input lies in memory.
READS_STRIDES = frozenset({"as_strided", "as_strided_scatter", "view", "view_as", "view_as_complex"})

_ALWAYS = ("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy")
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_TO_THE_END = 2**63 - 1

# Shapes are only those of the example, so these go by attributes alone.
_DOES_NOTHING: dict[str, Callable[[Operation], bool]] = {
    **dict.fromkeys((*_ALWAYS, "to"), lambda op: True),
    **dict.fromkeys(DROPOUTS, lambda op: not op["train"] or op["p"] == 0),
    **dict.fromkeys(("add", "sub"), lambda op: op["other"] == 0),
    **dict.fromkeys(("mul", "div"), lambda op: op["other"] == 1 and not op.attrs.get("rounding_mode")),
    "cat": lambda op: len(op.inputs) == 1,
    "pad": lambda op: all(amount == 0 for amount in op["pad"]),
    "permute": lambda op: op["dims"] == list(range(len(op["dims"]))),
    "slice": lambda op: op["start"] in (None, 0) and op["end"] in (None, _TO_THE_END) and op["step"] == 1,
}


def _is_identity(op: Operation) -> bool:
    return _DOES_NOTHING[op.type](op) and op.inputs[0].is_tensor and op.inputs[0].dtype == op.output.dtype


def _layout_matters(op: Operation) -> str | None:
    waiting = op.children if op.type in _ALWAYS else []
    while waiting:
        child = waiting.pop()
        if child.type in READS_STRIDES:
            return f"{child.name} depends on the memory layout that it gives"
        if may_return_view(child._operator):
            waiting += child.children if child.type not in _ALWAYS else []
    return None


def _input(op: Operation) -> Variable:
    return op.inputs[0]


def _is_unused(op: Operation) -> bool:
    return not any(variable._is_read for variable in op.outputs)


def _matters_to_training(op: Operation) -> bool:
    """Dropout on a weight does not: the call that reads the weight is given the result."""
    return op.type == "detach" if op.inputs[0].is_constant else op.type in DROPOUTS


def _identities(where: Callable[[Operation], bool]) -> Rule:
    return Rule("identities", Pattern(_DOES_NOTHING, name="op", where=where), _input, _layout_matters)


UNUSED = Rule("unused", Pattern(None, name="op", where=_is_unused), lambda op: op.graph.remove(op))
KEEPING_DROPOUT = _identities(lambda op: _is_identity(op) and not _matters_to_training(op))
RULES = UNUSED, _identities(_is_identity)
