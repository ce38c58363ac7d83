"""Cutting an unfolded graph into a tap for each of the user's calls, and putting those on their modules."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from fxq.capture.calls import Call, Recording, Run
from fxq.ir.graph import Graph
from fxq.ir.operators import RECURRENT
from fxq.ir.types import Type
from fxq.ir.views import Operation, Variable
from fxq.training import scopes
from fxq.training.formulas import Home, NotGivenError
from fxq.training.scopes import Table, Tap
from fxq.training.unfolded import Edit, Unfolded, out_of_reach

# These have a fused path of their own, which they leave while a mode is active.
_FUSING = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


class Ports:
    """Which variables of a fresh capture are the arguments and the results of each call. They go by their names."""

    def __init__(self, graph: Graph, recording: Recording) -> None:
        self.recording = recording
        self.arguments: dict[Call, dict[str, list[int]]] = {}
        self.results: dict[Call, list[str | None]] = {}
        for call, operations in operations_by_call(graph, recording).items():
            read = dict.fromkeys(
                _table(own) for op in operations for own in op.inputs if own.producer not in operations
            )
            written = dict.fromkeys(own for op in reversed(operations) for own in op.outputs)
            found = ((_take(read, kind), places) for kind, places in call.arguments)
            self.arguments[call] = {name: places for name, places in found if name}
            self.results[call] = [_take(written, kind) for kind in call.results]


def operations_by_call(graph: Graph, recording: Recording) -> dict[Call, list[Operation]]:
    found = defaultdict(list)
    for op in graph.operations.values():
        if "call" in op._origin:
            found[recording.calls[op._origin["call"]]].append(op)
    return found


def _table(variable: Variable) -> Variable:
    """With `max_norm`, a later lookup reads an earlier one's result in the graph, but the table itself in the model."""
    return _table(op.inputs[0]) if (op := variable.producer) and op.type == "embedding_renorm" else variable


def _take(variables: dict[Variable, None], kind: Type) -> str | None:
    """The first of this type, where all floats are alike. Operators take tensors in the order that functions do."""

    def outline(own: Any) -> object:
        return own.shape, own.dtype.is_floating_point or own.dtype

    for variable in variables:
        if variable.is_tensor and outline(variable) == outline(kind):
            del variables[variable]
            return variable._names[0]
    return None


def graft(model: nn.Module, unfolded: Unfolded, ports: Ports, paths: Mapping[str, str]) -> list[Tap]:
    """`paths` gives, for the graph's tensors by name, where they are in `model`. Returns the taps."""
    recording, cutter = ports.recording, _Cutter(unfolded, ports)

    def home_of(caller: str, name: str) -> Home | None:
        """From the nearest module that holds both, so that a copy of a part takes no more than it needs."""
        if name not in paths:
            return unfolded.homes.get(name)
        shared = os.path.commonprefix([caller.split("."), (parts := paths[name].split("."))[:-1]])  # noqa: RUF071
        return model.get_submodule(".".join(shared)), ".".join(parts[len(shared) :])

    runs: dict[str, list[Run]] = defaultdict(list)
    for run in recording.runs:
        runs[run.path].append(run)
    tables: dict[Run, Table] = {}
    for run in reversed(recording.runs):  # a caller comes after those that it runs

        def entry(own: Call | Run, run: Run = run) -> Tap | Table | None:
            if isinstance(own, Call):
                return cutter.tap(own, functools.partial(home_of, run.path))
            return tables[own] if len(runs[own.path]) > 1 else None

        entries = {key: list(map(entry, calls)) for key, calls in run.calls.items()}
        tables[run] = Table({key: own for key, own in entries.items() if any(map(_acts, own))})
    tapped = {key for table in tables.values() for key in table.entries}
    for path, own in runs.items():
        # One without taps needs a scope only to hide its calls from a caller that has taps on the same lines.
        module = model.get_submodule(path)
        if isinstance(module, _FUSING) or any(not tapped.isdisjoint(run.calls) for run in own):
            scopes.install(module, path, tables[own[0]], is_shared=len(own) > 1)
    return [tap for table in tables.values() for own in table.entries.values() for tap in own if isinstance(tap, Tap)]


def _acts(entry: Tap | Table | None) -> bool:
    return bool(entry.entries) if isinstance(entry, Table) else entry is not None


class _Cutter:
    def __init__(self, unfolded: Unfolded, ports: Ports) -> None:
        self._ports, self._operations = ports, operations_by_call(unfolded.graph, ports.recording)
        self._inputs, self._outputs = self._by_call(unfolded.inputs), self._by_call(unfolded.outputs)
        self._named = {name: own for own in unfolded.graph.variables.values() for name in own._names}
        self._formula = unfolded.formula
        self._quantized = {edit.old: edit.new for edit in unfolded.outputs}

    def tap(self, call: Call, home_of: Callable[[str], Home | None]) -> Tap | None:
        inputs, outputs = self._inputs.get(call, []), self._outputs.get(call, [])
        if not inputs and not outputs:
            return None
        arguments = {
            self._as_read(self._named[name]): places
            for name, places in self._ports.arguments[call].items()
            if name in self._named
        }
        results = [self._named.get(name or "") for name in self._ports.results[call]]
        read = [places[0] for places in arguments.values()]
        tap = Tap(sum(len(places) for _, places in call.arguments), call.writes_in_place, read)
        changes = self._changed_arguments(call, inputs, arguments)
        try:
            if changes is not None and all(edit.old in results for edit in outputs):
                tap.written = [arguments.get(old, []) for old in changes]  # type: ignore[arg-type]
                tap.before = self._formula(list(arguments), list(changes.values()), home_of) if changes else None
                tap.after = {results.index(old): self._formula([old], [new], home_of) for _, old, new in outputs if old}
                return tap
            if wanted := [self._as_read(own) for own in results if own]:
                tap.instead = self._formula(list(arguments), wanted, home_of)
                if len(wanted) == len(results):
                    return tap
        except NotGivenError:
            pass
        raise out_of_reach([*inputs, *outputs][0].op)

    def _changed_arguments(
        self, call: Call, edits: list[Edit], arguments: Mapping[Variable, list[int]]
    ) -> dict[Variable | None, Variable] | None:
        """If other arguments are all that the call needs. It then keeps its own settings, such as its dropout."""
        operations = [op for op in self._operations[call] if not op.output.is_constant]
        recurrent = [op for op in operations if op.type in RECURRENT]
        if len(operations) > 1 and not recurrent and edits:
            return None
        changes: dict[Variable | None, Variable] = {}
        for op, old, new in edits:
            if not recurrent or op in recurrent:
                changes[next((first for first, last in changes.items() if last == old), old)] = new
        return changes if all(old is None or old in arguments for old in changes) else None

    def _as_read(self, variable: Variable) -> Variable:
        return self._quantized.get(variable, variable)

    def _by_call(self, edits: Iterable[Edit]) -> dict[Call, list[Edit]]:
        found = defaultdict(list)
        for edit in edits:
            if "call" not in edit.op._origin:
                raise out_of_reach(edit.op)
            found[self._ports.recording.calls[edit.op._origin["call"]]].append(edit)
        return found
