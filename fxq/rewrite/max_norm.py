"""A table with `max_norm` shortens each row as it is read. Shortening them all beforehand gives the same rows."""

from fxq.ir.layers import is_weight
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call

_RENORM, _LOOKUPS = "embedding_renorm", ("embedding", "embedding_bag")
_EPSILON = 1e-7  # PyTorch's own
_ROUNDING = 1e-5


def _repeats(renorm: Operation) -> list[Operation]:
    """`renorm`, and those that later calls of the same module apply to its result."""
    alike = (op for op in renorm.output.consumers if op.type == _RENORM and op.attrs == renorm.attrs)
    return [renorm, *(repeat for op in alike for repeat in _repeats(op))]


def _check(renorm: Operation) -> str | None:
    repeats = _repeats(renorm)
    if all(_is_only_looked_up(op, repeats) for op in repeats):
        return None
    longest = renorm["self"].value.detach().norm(renorm["norm_type"], dim=1).max()
    if longest <= renorm["max_norm"] * (1 + _ROUNDING):
        return None
    return "the table is also read elsewhere, and has rows that are still too long"


def _is_only_looked_up(renorm: Operation, repeats: list[Operation]) -> bool:
    def is_own_lookup(op: Operation) -> bool:
        return op.type in _LOOKUPS and _source(op["indices"]) == _source(renorm["indices"])

    return not renorm.output.is_output and all(op in repeats or is_own_lookup(op) for op in renorm.output.consumers)


def _source(indices: Variable) -> Variable:
    while (producer := indices.producer) and producer.type in ("contiguous", "reshape"):
        indices = producer["self"]
    return indices


def _shorten_all(renorm: Operation) -> Variable:
    table, limit = renorm["self"], renorm["max_norm"]
    fixed = call("detach", table)
    norms = call("linalg_vector_norm", fixed, renorm["norm_type"], [1], True)
    shares = call("where", call("gt", norms, limit), call("div", call("add", norms, _EPSILON), limit), 1.0)
    # As in PyTorch, a row's gradient is that of the shortened row.
    shortened = call("add", call("div", fixed, shares), call("sub", table, fixed))
    for op in reversed(_repeats(renorm)):
        for lookup in op.output.consumers:
            lookup._origin["decomposed"] = True
        if op != renorm:
            op.graph.remove(op)
    return shortened


RULE = Rule("max_norm", Pattern(_RENORM, name="renorm", where=lambda op: is_weight(op["self"])), _shorten_all, _check)
