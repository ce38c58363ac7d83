"""Operations and variables: typed views of fx nodes, with no state of their own."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, cast

import torch
from torch import fx

from fxq._support import internals
from fxq._support.internals import OpOverload
from fxq._support.precision import full_precision
from fxq.errors import FxqError
from fxq.ir import operators, schema, storage, wiring
from fxq.ir.plan import Choice, Transform, TransformKind
from fxq.ir.types import TensorType
from fxq.numerics.quantizers import Quantizer


class Owner(Protocol):
    """The `Graph` that a view belongs to, as far as it is used through views."""

    module: fx.GraphModule

    def add_operation(self, type: str, inputs: Sequence[Any] = ..., /, **attrs: Any) -> Operation: ...
    def add_constant(self, name: str, value: Any) -> Variable: ...
    def __getattr__(self, name: str) -> Any: ...


class Origin(TypedDict, total=False):
    """Where an operation came from."""

    module: str
    source: str
    fused: tuple[str, ...]  # what was folded into it, for reports
    decomposed: bool  # whether a rule made this layer of an operator that hid its weight
    is_helper: bool  # whether a decomposition added it, to scale each channel
    parted_from: str  # for a table, the layer that it was tied to
    call: int  # which of the user's torch calls made it, if those were recorded


class _View:
    __slots__ = ("_node", "graph")

    def __init__(self, graph: Any, node: fx.Node) -> None:
        self.graph: Owner = graph
        self._node = node

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._node is self._node

    def __hash__(self) -> int:
        return hash(self._node)

    def __lt__(self, other: _View) -> bool:
        """Whether it comes earlier in the graph."""
        return self._node < other._node

    @property
    def _is_removed(self) -> bool:
        return internals.is_erased(self._node)

    def _operations(self, nodes: Iterable[fx.Node]) -> list[Operation]:
        return [Operation(self.graph, node) for node in sorted(set(nodes)) if wiring.is_operation(node)]

    def upstream(self) -> list[Operation]:
        """Every operation that this depends on, in topological order."""
        return self._operations(wiring.reachable(self._node, lambda node: node.all_input_nodes))

    def downstream(self) -> list[Operation]:
        """Every operation that depends on this, in topological order."""
        return self._operations(wiring.reachable(self._node, lambda node: node.users))


class Variable(_View):
    """An input of the graph, a parameter, or one output of an operation."""

    __slots__ = ()

    @property
    def name(self) -> str:
        if self._node.op == "placeholder":
            return next(name for name, variable in self.graph.inputs.items() if variable == self)
        return str(self._node.target) if self.is_parameter else self._node.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes for the example that the graph was captured with; None where one depends on data."""
        return getattr(self._node.meta["type"], "shape", ())

    @property
    def dtype(self) -> torch.dtype:
        return self._node.meta["type"].dtype

    @property
    def is_tensor(self) -> bool:
        """False for a Python number, such as the size of a dynamic axis."""
        return isinstance(self._node.meta["type"], TensorType)

    @property
    def is_parameter(self) -> bool:
        return self._node.op == "get_attr"

    @property
    def is_constant(self) -> bool:
        """Whether this is a parameter, or computed from parameters alone."""
        return self._node.meta["constant"]

    @property
    def is_output(self) -> bool:
        return any(user.op == "output" for user in self._node.users)

    @property
    def _is_read(self) -> bool:
        return bool(self._node.users)

    @property
    def _names(self) -> tuple[str, ...]:
        """Its own, then those of the variables that rules have replaced by it, which lay further downstream."""
        return self._node.name, *self._node.meta.get("replaces", ())

    @property
    def _example(self) -> Any:
        """What a number, such as a dynamic size, was in the example."""
        return self._node.meta["type"].example

    def _succeed(self, old: Variable) -> None:
        self._node.meta["replaces"] = tuple(dict.fromkeys((*self._names, *old._names)))[1:]

    @property
    def value(self) -> Any:
        """The tensor of a constant, otherwise None. That of a parameter can be assigned."""
        if self.is_parameter:
            return storage.get(self.graph.module, self._node.target)
        if not self.is_constant:
            return None
        values: dict[fx.Node, Any] = {}
        for node in sorted({self._node, *wiring.reachable(self._node, lambda node: node.all_input_nodes)}):
            if isinstance(node.target, str):
                values[node] = storage.get(self.graph.module, node.target)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                with torch.no_grad(), full_precision(self.graph.device):
                    values[node] = node.target(*args, **kwargs)
        return values[self._node]

    @value.setter
    def value(self, value: Any) -> None:
        self.graph._assign({self: self.graph._owned(value)})

    @property
    def producer(self) -> Operation | None:
        node = self._node.all_input_nodes[0] if self._node.target is operator.getitem else self._node
        return Operation(self.graph, node) if wiring.is_operation(node) else None

    @property
    def output_index(self) -> int | None:
        """Which of its producer's outputs this is."""
        return producer.outputs.index(self) if (producer := self.producer) else None

    @property
    def consumers(self) -> list[Operation]:
        return self._operations(self._node.users)

    @property
    def uses(self) -> list[tuple[Operation, int]]:
        """Each consumer with the input port on which it reads this, once for each port."""
        return [(op, port) for op in self.consumers for port, read in enumerate(op.inputs) if read == self]

    @property
    def sole_consumer(self) -> Operation | None:
        """The only operation that reads this, unless there are others or it is an output of the graph."""
        return self.consumers[0] if len(self._node.users) == 1 and not self.is_output else None

    @property
    def quantizer(self) -> Quantizer | None:
        """The quantizer whose scale and zero point this has, or None for a float value."""
        return node.quantizer if (node := quantizer_node_of(self)) else None

    def __repr__(self) -> str:
        return f"<Variable {self.name}: {self._node.meta['type']}>"


class Operation(_View):
    """One call of an operator. `op["weight"]` reads any of its arguments by the name in the operator's schema."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def type(self) -> str:
        return "quantize" if self._node.op == "call_module" else operators.type_name(self._node.target)

    @property
    def module(self) -> str:
        """The path of the user's module that made this call; empty for the model itself."""
        return self._origin.get("module", "")

    @property
    def source(self) -> str:
        """The user's file and line."""
        return self._origin.get("source", "")

    @property
    def inputs(self) -> list[Variable]:
        nodes = wiring.nodes_in((self._node.args, self._node.kwargs))
        return [Variable(self.graph, node) for node in nodes if wiring.is_variable(node)]

    @property
    def outputs(self) -> list[Variable]:
        if not isinstance(self._node.meta["type"], tuple):
            return [Variable(self.graph, self._node)]
        return [Variable(self.graph, node) for node in sorted(self._node.users, key=lambda node: node.args[1])]  # type: ignore[arg-type,return-value]

    @property
    def output(self) -> Variable:
        """The first output, which for most operations is the only one."""
        return self.outputs[0]

    @property
    def parents(self) -> list[Operation]:
        return list(dict.fromkeys(producer for variable in self.inputs if (producer := variable.producer)))

    @property
    def children(self) -> list[Operation]:
        return self._operations(user for variable in self.outputs for user in variable._node.users)

    @property
    def attrs(self) -> Attributes:
        return Attributes(self)

    @property
    def quantizer(self) -> Quantizer | None:
        """The module of a `quantize` operation."""
        return self.graph.module.get_submodule(self._node.target) if self._node.op == "call_module" else None  # type: ignore[arg-type,return-value]

    @property
    def subgraphs(self) -> list[Any]:
        """The branches of a `cond`, or the condition and body of a `while_loop`."""
        bodies = [node for node in self._node.all_input_nodes if node.op == "get_attr" and not wiring.is_variable(node)]
        return [self.graph._subgraph(str(node.target)) for node in bodies]

    def __getitem__(self, name: str) -> Any:
        named = self._arguments()
        if name not in named:
            raise FxqError(f"{self.name!r} ({self.type}) has no argument {name!r}. Valid: {', '.join(named)}.")
        value = fx.map_arg(named[name], lambda node: Variable(self.graph, node))  # type: ignore[arg-type,return-value]
        return list(value) if isinstance(value, list) else value

    def set_input(self, port: int | str, variable: Variable | None) -> None:
        """Read `variable` on an input port, given by its index or by the argument's name."""
        if isinstance(port, str):
            self._set_arguments({port: variable})
            return
        if not 0 <= port < len(self.inputs):
            raise FxqError(f"{self.name!r} has {len(self.inputs)} inputs, and so no port {port}.")
        replacement, ports = self.graph._unwrap(variable), itertools.count()

        def choose(node: fx.Node) -> fx.Node:
            return replacement if wiring.is_variable(node) and next(ports) == port else node

        self.graph._rewire({self.graph._unwrap(self): fx.map_arg((self._node.args, self._node.kwargs), choose)})

    def add_input(self, variable: Variable) -> None:
        """Append to a list of tensors, as of `cat`, or fill the first vacant optional tensor, such as a bias."""
        for parameter in schema.parameters(self._node.target):
            current = self[parameter.name]
            if schema.element_type(parameter) == "Tensor" and isinstance(current, list | None):
                self._set_arguments({parameter.name: variable if current is None else [*current, variable]})
                return
        raise FxqError(f"{self.name!r} ({self.type}) has no room for another input. Use set_input to replace one.")

    def paths_to(self, end: Operation) -> Iterator[list[Operation]]:
        """Every path from this operation to `end`. Each residual block doubles their number, so they come lazily."""
        on_the_way = {end, *end.upstream()}
        waiting = [[self]]
        while waiting:
            path = waiting.pop()
            if path[-1] == end:
                yield path
            else:
                waiting += [[*path, child] for child in reversed(path[-1].children) if child in on_the_way]

    # For the rest of fxq

    @property
    def _origin(self) -> Origin:
        return cast(Origin, self._node.meta)

    @property
    def _choice(self) -> Choice:
        """Its entry in the plan as last drawn up. A pass reads this, so that its own edits cost no new plan."""
        return (self.graph._plan or {}).get(self.name, Choice())

    @property
    def _inserted(self) -> str | None:
        """On which side of a layer a transform of channels has put it, if one did."""
        return transform.inserted if (transform := self.graph._transforms.get(self.name)) else None

    def _record(self, kind: TransformKind, inserted: Literal["before", "after"] | None = None) -> None:
        earlier = self.graph._transforms.get(self.name, Transform(()))
        kinds = tuple(dict.fromkeys([*earlier.kinds, kind]))
        self.graph._transforms[self.name] = Transform(kinds, inserted or earlier.inserted)
        self.graph._changed()

    @property
    def _is_helper(self) -> bool:
        return self._origin.get("is_helper", False)

    @property
    def _operator(self) -> Any:
        """What it calls: an overload, a function of sizes, or a quantizer."""
        return self.quantizer or self._node.target

    def _move_before(self, other: Operation) -> None:
        """For an operation with one output that nothing reads yet, and whose inputs all precede `other`."""
        other._node.prepend(self._node)
        self.graph._changed()

    def _does_the_same_as(self, other: Operation) -> bool:
        return all(getattr(self._node, part) == getattr(other._node, part) for part in ("target", "args", "kwargs"))

    def _call(self, read: Callable[[Variable], Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments for `_operator`, given the value of each input."""

        def value(node: fx.Node) -> Any:
            is_subgraph = node.op == "get_attr" and not wiring.is_variable(node)
            return storage.get(self.graph.module, node.target) if is_subgraph else read(Variable(self.graph, node))

        return fx.map_arg((self._node.args, self._node.kwargs), value)

    def _results(self, result: Any) -> dict[Variable, Any]:
        """The value of each output, from what `_operator` returned."""
        return {Variable(self.graph, node): value for node, value in wiring.unpacked(self._node, result)}

    def _arguments(self) -> dict[str, Any]:
        return schema.by_name(self._node.target, self._node.args, self._node.kwargs)

    def _set_arguments(self, changes: Mapping[str, Any]) -> None:
        target = self._node.target
        if not isinstance(target, OpOverload):
            raise FxqError(f"{self.name!r} ({self.type}) has no named arguments. Set its inputs by port.")
        coerced = {name: schema.coerce(target, name, self.graph._unwrap(value)) for name, value in changes.items()}
        call = schema.as_call(target, self._arguments() | coerced)
        self.graph._rewire({self.graph._unwrap(self): call})

    def __repr__(self) -> str:
        return f"<Operation {self.name}: {self.type}>"


class Attributes(Mapping[str, Any]):
    """The arguments of an operation that are not tensors. Setting one infers all that lies downstream again."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def __iter__(self) -> Iterator[str]:
        for parameter in schema.parameters(self._operation._node.target):
            if schema.element_type(parameter) != "Tensor" or isinstance(self._operation[parameter.name], int | float):
                yield parameter.name

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        self._check(name)
        return self._operation[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, changes: Mapping[str, Any]) -> None:
        """Set several attributes at once, for changes that are valid only together."""
        for name in changes:
            self._check(name)
        self._operation._set_arguments(changes)

    def _check(self, name: str) -> None:
        if name not in (valid := list(self)):
            raise _UnknownAttributeError(f"{self._operation!r} has no attribute {name!r}. Valid: {', '.join(valid)}.")

    def __repr__(self) -> str:
        return repr(dict(self))


class _UnknownAttributeError(FxqError, KeyError):
    """Also a KeyError, which `in` and `get` rely on."""

    __str__ = FxqError.__str__


def passes_scale(op: Operation) -> bool:
    """Whether the outputs of `op` keep the scale and zero point of its first input."""
    if op.type == "pad":
        return op["mode"] != "constant" or not op["value"]
    custom = operators.CUSTOM.get(op._node.target)
    return custom.role == "passing" if custom else op.type in operators.PASSING


def quantizer_node_of(variable: Variable) -> Operation | None:
    """The `quantize` operation whose scale and zero point `variable` has."""
    while (producer := variable.producer) and passes_scale(producer):
        variable = producer.inputs[0]
    return producer if producer and producer.type == "quantize" else None
