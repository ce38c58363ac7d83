"""Cutting an unfolded graph into a call hook for each of the user's calls, and putting those on their modules."""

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
from fxq.modules.intercepting import CallHook, Table, install, is_intercepted
from fxq.modules.relocating import MovablePlace
from fxq.training.formulas import Home, NotGivenError
from fxq.training.unfolded import Edit, Unfolded, out_of_reach

# These have a fused path of their own, which they leave while a mode is active.
_FUSING = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


class Ports:
    """Which variables of a fresh capture are the arguments and the results of each call. They go by their names."""

    def __init__(self, graph: Graph, recording: Recording) -> None:
        self.recording = recording
        for run in recording.runs:
            run.calls = {(name, MovablePlace(place)): calls for (name, place), calls in run.calls.items()}
        self.arguments: dict[Call, dict[str, list[int]]] = {}
        self.results: dict[Call, list[str | None]] = {}
        for call, operations in operations_by_call(graph, recording).items():
            read = dict.fromkeys(
                _table(variable) for op in operations for variable in op.inputs if variable.producer not in operations
            )
            written = dict.fromkeys(output for op in reversed(operations) for output in op.outputs)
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

    def outline(typed: Any) -> object:
        return typed.shape, typed.dtype.is_floating_point or typed.dtype

    for variable in variables:
        if variable.is_tensor and outline(variable) == outline(kind):
            del variables[variable]
            return variable._names[0]
    return None


def attach(
    modules: Mapping[str, nn.Module], unfolded: Unfolded, ports: Ports, paths: Mapping[str, str]
) -> list[CallHook]:
    """Returns the hooks, which replace any earlier ones. `paths` are those of the graph's tensors, by name."""
    recording, cutter = ports.recording, _Cutter(unfolded, ports)

    def home_of(caller: str, name: str) -> Home | None:
        """From the nearest module that holds both, so that a copy of a part takes no more than it needs."""
        if name not in paths:
            return unfolded.homes.get(name)
        shared = os.path.commonprefix([caller.split("."), (parts := paths[name].split("."))[:-1]])  # noqa: RUF071
        return modules[".".join(shared)], ".".join(parts[len(shared) :])

    runs: dict[str, list[Run]] = defaultdict(list)
    for run in recording.runs:
        runs[run.path].append(run)
    tables: dict[Run, Table] = {}
    for run in reversed(recording.runs):  # a caller comes after those that it runs

        def entry(callee: Call | Run, run: Run = run) -> CallHook | Table | None:
            if isinstance(callee, Call):
                return cutter.hook(callee, functools.partial(home_of, run.path))
            return tables[callee] if len(runs[callee.path]) > 1 else None

        entries = {key: list(map(entry, calls)) for key, calls in run.calls.items()}
        tables[run] = Table({key: found for key, found in entries.items() if any(map(_acts, found))})
    hooked = {key for table in tables.values() for key in table.entries}
    for path, its_runs in runs.items():
        # One without hooks needs a scope only to hide its calls from a caller that has hooks on the same lines.
        module, is_hooked = modules[path], any(not hooked.isdisjoint(run.calls) for run in its_runs)
        if is_hooked or isinstance(module, _FUSING) or is_intercepted(module):
            install(module, path, tables[its_runs[0]], is_shared=len(its_runs) > 1)
    rows = (row for table in tables.values() for row in table.entries.values())
    return [hook for row in rows for hook in row if isinstance(hook, CallHook)]


def _acts(entry: CallHook | Table | None) -> bool:
    return bool(entry.entries) if isinstance(entry, Table) else entry is not None


class _Cutter:
    def __init__(self, unfolded: Unfolded, ports: Ports) -> None:
        self._ports, self._operations = ports, operations_by_call(unfolded.graph, ports.recording)
        self._inputs, self._outputs = self._by_call(unfolded.inputs), self._by_call(unfolded.outputs.values())
        self._named = {name: variable for variable in unfolded.graph.variables.values() for name in variable._names}
        self._formula, self._as_read = unfolded.formula, unfolded.as_read

    def hook(self, call: Call, home_of: Callable[[str], Home | None]) -> CallHook | None:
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
        types = {place: kind.dtype for kind, places in call.arguments for place in places}  # type: ignore[union-attr]
        hook = CallHook([types[place] for place in sorted(types)], call.writes_in_place, read)
        changes = self._changed_arguments(call, inputs, arguments)
        try:
            if changes is not None and all(edit.old in results for edit in outputs):
                hook.written = [arguments.get(old, []) for old in changes]  # type: ignore[arg-type]
                hook.before = self._formula(list(arguments), list(changes.values()), home_of) if changes else None
                hook.after = {
                    results.index(old): self._formula([old], [new], home_of) for _, old, new in outputs if old
                }
                return hook
            if wanted := [self._as_read(result) for result in results if result]:
                hook.instead = self._formula(list(arguments), wanted, home_of)
                if len(wanted) == len(results):
                    return hook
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

    def _by_call(self, edits: Iterable[Edit]) -> dict[Call, list[Edit]]:
        found = defaultdict(list)
        for edit in edits:
            if "call" not in edit.op._origin:
                raise out_of_reach(edit.op)
            found[self._ports.recording.calls[edit.op._origin["call"]]].append(edit)
        return found
