"""Running rules to a fixed point."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from fxq._support.threads import exclusively
from fxq.errors import FxqError, check_choice
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.rewrite import (
    bags,
    batch_norm,
    canonical_forms,
    cells,
    channel_constants,
    constants,
    contractions,
    experts,
    identities,
    max_norm,
)
from fxq.rewrite.pattern import Captures, Rule

_MOST_SWEEPS = 50
_CANONICAL = (*cells.RULES, bags.RULE, max_norm.RULE, experts.RULE, *contractions.RULES, *canonical_forms.RULES)


@dataclass(frozen=True)
class Finding:
    """One rule at one operation. `reason` says why it declined."""

    rule: str
    operation: str
    module: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.rule} at {self.module or self.operation}{f': {self.reason}' if self.reason else ''}"


@dataclass
class Normalization:
    """What `normalize` did."""

    rewritten: list[Finding] = field(default_factory=list)
    declined: list[Finding] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([*(f"rewrote {f}" for f in self.rewritten), *(f"declined {f}" for f in self.declined)])


def normalize(
    graph: Graph, *, skip: Collection[str] = (), rules: Iterable[Rule] = (), batch_norm_as_conv: bool = False
) -> Normalization:
    """Rewrite `graph`, in place, into its normal form. Its results stay the same within float rounding.

    Args:
        skip: names of rules to switch off.
        rules: further rules, which are tried first.
        batch_norm_as_conv: turn a BatchNorm that cannot fold into a depthwise convolution, not a scale and shift.

    Returns:
        What was rewritten, and what was declined and why.

    Raises:
        FxqError: if a name in `skip` is unknown, a rule changes a type, or the rules never settle.
    """
    lowering = batch_norm.AS_CONVOLUTION if batch_norm_as_conv else batch_norm.AS_SCALE_AND_SHIFT
    every = [*rules, *identities.RULES, *_CANONICAL, constants.FOLD, *channel_constants.RULES, batch_norm.FUSION]
    skipped = [skip] if isinstance(skip, str) else skip
    for name in skipped:
        check_choice("rule", name, dict.fromkeys(rule.name for rule in (*every, lowering)))
    report = Normalization()
    # A BatchNorm is given up on only once nothing else can clear its way.
    for phase in (every, [*every, lowering]):
        _run(graph, [rule for rule in phase if rule.name not in skipped], report)
    return report


def canonicalize(graph: Graph) -> None:
    """The part of `normalize` that folds nothing. Each of the user's calls still has operations that compute it."""
    _run(graph, [identities.KEEPING_DROPOUT, *_CANONICAL], Normalization())


@exclusively()
def _run(graph: Graph, rules: Sequence[Rule], report: Normalization) -> None:
    @cache
    def rooted_at(type: str) -> list[Rule]:
        return [rule for rule in rules if rule.pattern._types is None or type in rule.pattern._types]

    for _ in range(_MOST_SWEEPS):
        done = len(report.rewritten)
        declined = [
            finding for op in list(graph.operations.values()) for finding in _visit(op, rooted_at(op.type), report)
        ]
        if len(report.rewritten) == done:  # only now is it known that no later rewrite lifts these reasons
            report.declined = list(dict.fromkeys([*report.declined, *declined]))
            return
    raise FxqError(f"The rules never settle; the last was {report.rewritten[-1]}. Give it a check that ends the cycle.")


def _visit(op: Operation, rules: Sequence[Rule], report: Normalization) -> list[Finding]:
    """Apply the first rule that fits. Otherwise, return why those that matched declined."""
    declined = []
    for rule in () if op._is_removed else rules:
        for captures in rule.pattern._matches(op, {}):
            if reason := rule.check and rule.check(**captures):
                declined.append(Finding(rule.name, op.name, op.module, reason))
            else:
                report.rewritten.append(Finding(rule.name, op.name, op.module))
                apply_rule(rule, op, captures)
                return []
    return declined


def first_match(rule: Rule, root: Operation) -> Captures | None:
    """The captures that pass the rule's check, if any do."""
    found = () if root._is_removed else rule.pattern._matches(root, {})
    return next((captures for captures in found if not (rule.check and rule.check(**captures))), None)


def apply_rule(rule: Rule, root: Operation, captures: Captures) -> None:
    graph = root.graph
    touched = [root, *(captured for captured in captures.values() if isinstance(captured, Operation))]
    were_read = [variable for op in touched for variable in op.inputs]
    result = rule.rewrite(**captures)
    replacements = [result] if isinstance(result, Variable) else list(result or ())
    for old, new in zip(root.outputs, replacements, strict=False) if replacements else ():
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise FxqError(f"Rule {rule.name!r} offers {new!r} in place of {old!r}. A rewrite must keep types.")
        graph.replace(old, new)
        new._succeed(old)
        _inherit_origin(new.producer, root)
    graph._erase_unused([*were_read, *([root] if replacements else [])])


def _inherit_origin(op: Operation | None, root: Operation) -> None:
    """For the operations that a rewrite added."""
    if op and "module" not in op._origin:
        op._origin.update({"module": root.module, "source": root.source})
        if "call" in root._origin:
            op._origin["call"] = root._origin["call"]
        for parent in op.parents:
            _inherit_origin(parent, root)
