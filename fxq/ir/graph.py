"""The graph."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, fx, nn

from fxq._support.files import PathLike
from fxq._support.precision import full_precision
from fxq.errors import FxqError
from fxq.ir import archive, codec, factory, inspection, storage, sums, wiring
from fxq.ir.plan import Plan, Transform
from fxq.ir.signature import Input, Parameters, Signature
from fxq.ir.trees import Tree
from fxq.ir.types import type_of
from fxq.ir.views import Operation, Variable, _View
from fxq.numerics.quantizers import Quantizer

T = TypeVar("T")


class Graph(nn.Module):
    """A model as a graph of pure ATen operators. It is called like the model. Get one from `fxq.trace`.

    Every edit either leaves the graph valid, with all shapes inferred, or raises `FxqError` and changes nothing.

    Attributes:
        name: the model's class name, unless changed.
        origin: what the graph was built from.
        extensions: free for the user's own data. It is copied, and saved if it is JSON.
        module: the `torch.fx.GraphModule` that stores the graph. Edit it only through this class.
    """

    def __init__(self, module: fx.GraphModule, signature: Signature, name: str, origin: str) -> None:
        super().__init__()
        self.module = module
        self.name = name
        self.origin = origin
        self.extensions: dict[str, Any] = {}
        self._signature = signature
        self._stale = True  # whether the generated code lags behind the nodes
        self._module_types: dict[str, list[str]] = {}  # for each of the user's modules, its class and bases
        self._notes: list[str] = []  # what the user should know of how the graph was made
        self._plan: Plan[Any] | None = None
        self._transforms: dict[str, Transform] = {}  # by operation. They are in the weights, so every plan gets them
        self._counted_outputs: tuple[str, ...] = ()  # those that the user wants error measured on; by default, all
        self._has_integer_outputs = False  # whether a file gives the codes of the float ones
        self._sample: Any = None  # a little real input to check exports on. It is the user's data, and is never saved
        self._extremes: list[tuple[Tensor, ...]] = []  # likewise: the loudest and the quietest inputs
        self._padding: Any = None  # what the executor has found out about the masks among the inputs
        self._shared_memory: frozenset[int] = frozenset()  # addresses of the user's weights, which it may only read
        self._changed()

    # Reading

    @property
    def operations(self) -> Mapping[str, Operation]:
        """By name, in topological order."""
        return self._index(Operation, wiring.is_operation)

    @property
    def variables(self) -> Mapping[str, Variable]:
        return self._index(Variable, wiring.is_variable)

    @property
    def inputs(self) -> Mapping[str, Variable]:
        pairs = zip(self._signature.inputs, self.module.graph.find_nodes(op="placeholder"), strict=True)
        return {described.name: Variable(self, node) for described, node in pairs}

    @property
    def outputs(self) -> Mapping[str, Variable]:
        nodes = wiring.nodes_in((self.module.graph.output_node().args, {}))
        return {name: Variable(self, node) for name, node in zip(self._signature.output_names, nodes, strict=True)}

    @property
    def dynamic_axes(self) -> Mapping[str, Mapping[int, str]]:
        """For each input, the names of the axes that take any size."""
        return {described.name: dict(described.axes) for described in self._signature.inputs}

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers()), torch.empty(0)).device

    @property
    def plan(self) -> Plan[Any] | None:
        """For each operation its kernel and formats, or why it is float. An edit changes it only where it must."""
        if self._plan is not None and not self._is_plan_current:
            self._adopt(self._plan.backend._revised(self, self._plan))
        return self._plan

    def validate(self) -> None:
        """Raise `FxqError` unless the graph is ordered, complete and rightly typed."""
        inspection.validate(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._signature.call(self._run, args, kwargs)

    def _run(self, inputs: Sequence[Tensor]) -> list[Any]:
        with self._precision():
            module = self._compiled()
            outputs = self._exact_forward(module, *inputs)
        # Convolutions may run channels-last inside, which a caller's `view` would trip over.
        return [out.contiguous() if isinstance(out, Tensor) else out for out in outputs]

    # Adding

    def add_operation(self, type: str, inputs: Sequence[Any] = (), /, *, name: str = "", **attrs: Any) -> Operation:
        """Add an operation that nothing reads yet, such as `add_operation("softmax", [x], dim=-1)`.

        `inputs` are the operator's leading arguments: variables, numbers, None, or tensors, which become constants.
        """
        return factory.add_operation(self, type, inputs, attrs, name or type)

    def add_parameter(self, name: str, value: Any) -> Variable:
        """Add a copy of `value` that `parameters()` yields."""
        tensor = self._owned(value)
        return self._store(name, nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))

    def add_constant(self, name: str, value: Any) -> Variable:
        """Add a copy of `value` as a buffer."""
        return self._store(name, self._owned(value))

    def mark_output(self, variable: Variable, name: str = "") -> None:
        """Return `variable` too: at the end of a tuple, list or dict, or else paired with the present result."""
        name, signature = name or variable.name, self._signature
        if name in (*signature.output_names, *signature.result.keys):
            raise FxqError(f"The graph already has an output {name!r}. Give another name.")
        self._set_outputs([*self.outputs.values(), variable])
        names = (*signature.output_names, name)
        self._signature = dataclasses.replace(signature, result=signature.result.with_leaf(name), output_names=names)

    # Reconnecting

    def insert_after(self, variable: Variable, type: str, inputs: Sequence[Any] = (), /, **attrs: Any) -> Operation:
        """Put a new operation between `variable`, its first input, and everything that reads it."""
        with factory.undone_on_error(self):
            op = self.add_operation(type, [variable, *inputs], **attrs)
            self.replace(variable, op.output)
        return op

    def insert_before(
        self, op: Operation, port: int, type: str, inputs: Sequence[Any] = (), /, **attrs: Any
    ) -> Operation:
        """Put a new operation on the one edge that enters `op` at `port`."""
        if not 0 <= port < len(op.inputs):
            raise FxqError(f"{op.name!r} has {len(op.inputs)} inputs, and so no port {port}.")
        with factory.undone_on_error(self):
            inserted = self.add_operation(type, [op.inputs[port], *inputs], **attrs)
            op.set_input(port, inserted.output)
        return inserted

    def replace(self, old: Variable, new: Variable) -> None:
        """Make all that read `old` read `new`, except the operations that compute `new` from it."""
        before, after = self._unwrap(old), self._unwrap(new)
        between = wiring.reachable(after, lambda node: (n for n in node.all_input_nodes if n > before)) | {after}
        self._rewire({
            user: fx.map_arg((user.args, user.kwargs), lambda node: after if node is before else node)
            for user in before.users
            if user not in between
        })  # fmt: skip

    def remove(self, op: Operation, port: int = 0) -> None:
        """Remove `op`, with whatever only it read. Its readers read its input at `port` instead."""
        self._unwrap(op)
        if read := [variable for variable in op.outputs if variable._is_read]:
            if len(read) > 1 or not 0 <= port < len(op.inputs):
                raise FxqError(f"No one input of {op.name!r} can stand for its outputs. Reconnect its readers first.")
            self.replace(read[0], op.inputs[port])
        self._erase_unused([op])

    # Copying and saving

    def copy(self) -> Self:
        """An independent copy, with tensors of its own."""
        return copy.deepcopy(self)

    def save(self, path: PathLike) -> None:
        """Write one file that `fxq.load` reads without the model's source."""
        self._check_has_values()
        description, tensors = codec.encode(self)
        archive.write(path, {"graph": description}, tensors)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        state = {key: value for key, value in vars(self).items() if key != "_indexes"}
        copied = memo[id(self)] = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(state, memo))
        copied._indexes = {}
        return copied

    def __getstate__(self) -> dict[str, Any]:
        """Without what is derived, and without the user's data."""
        derived: dict[str, Any] = {"_indexes": {}, "_exact_forward": None, "_stale": True, "_padding": None}
        return vars(self) | derived | {"_sample": None, "_extremes": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._compiled()

    def __repr__(self) -> str:
        return inspection.render(self)

    # For the rest of fxq

    def _fork(self) -> Self:
        """A copy that shares tensors with this graph. Stages replace tensors, and never write to them."""
        return copy.deepcopy(self, {id(t): t for t in itertools.chain(self.parameters(), self.buffers())})

    def _own_weights(self) -> None:
        """Copy those that it still shares with the model that it was captured from."""
        for weight in self.parameters():
            if self._shares(weight) or (weight.dim() == 2 and not weight.is_contiguous()):
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        self._shared_memory = frozenset()

    def _shares(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, nn.Parameter) and tensor.untyped_storage().data_ptr() in self._shared_memory

    def _on_cpu(self) -> Self:
        """Itself, or a copy that takes no room on the device that it is on."""
        if self.device.type == "cpu":
            return self
        self._check_has_values()
        moved = {id(buffer): buffer.cpu() for buffer in self.buffers()}
        moved |= {id(p): nn.Parameter(p.detach().cpu(), p.requires_grad) for p in self.parameters()}
        return copy.deepcopy(self, moved).cpu()

    def _check_has_values(self) -> None:
        if self.device.type == "meta":
            raise FxqError(f"{self.name} is on the meta device, so it has no values. Load or trace it again.")

    def _become(self, fork: Self) -> None:
        self.module, self._notes, self._plan, self._transforms = fork.module, fork._notes, fork._plan, fork._transforms
        self._changed()

    def _adopt(self, plan: Plan[Any] | None) -> None:
        self._plan, self._is_plan_current = plan and plan.with_transforms(self._transforms), True

    def _precision(self) -> AbstractContextManager[None]:
        """A simulation is true only in float32. Any other graph follows the caller's settings, as its model does."""
        return nullcontext() if self._plan is None or torch.compiler.is_compiling() else full_precision(self.device)

    def _compiled(self) -> fx.GraphModule:
        if self._stale:
            for inner in storage.graph_modules(self.module):
                inner.recompile()
            self._exact_forward, self._stale = sums.exact_forward(self), False
        return self.module

    def _changed(self) -> None:
        self._stale, self._is_plan_current = True, False
        self._indexes: dict[object, Any] = {}

    def _derived(self, key: object, derive: Callable[[Self], T]) -> T:
        """Remembered until the next edit."""
        if key not in self._indexes:
            self._indexes[key] = derive(self)
        return self._indexes[key]

    def _index(self, view: type[Operation | Variable], belongs: Callable[[fx.Node], bool]) -> Mapping[str, Any]:
        views = (view(self, node) for node in self.module.graph.nodes if belongs(node))
        return self._derived(view, lambda _: MappingProxyType({item.name: item for item in views}))

    def _unwrap(self, value: Any) -> Any:
        """`value` with nodes in place of views."""
        if isinstance(value, list | tuple):
            return [self._unwrap(item) for item in value]
        if not isinstance(value, _View):
            return value
        if value._node.graph is not self.module.graph or value._is_removed:
            raise FxqError(f"{value._node.name!r} was removed, or belongs to another graph. Look it up in this one.")
        return value._node

    def _rewire(self, calls: Mapping[fx.Node, wiring.Call]) -> None:
        self._changed()
        wiring.rewire(calls)

    def _set_outputs(self, variables: Sequence[Variable]) -> None:
        self._rewire({self.module.graph.output_node(): ((tuple(self._unwrap(variables)),), {})})

    def _replace_output(self, old: Variable, new: Variable) -> None:
        self._set_outputs([new if output == old else output for output in self.outputs.values()])

    def _erase_unused(self, views: Iterable[_View]) -> None:
        """Erase those that nothing reads, and all that only they read."""
        erased = wiring.erase_unused(view._node for view in views)
        for op, path in {(node.op, node.target) for node in erased if isinstance(node.target, str)}:
            # Operations that share a scale call one quantizer.
            if op == "get_attr" or all(other.target != path for other in self.module.graph.find_nodes(op=op)):
                storage.drop(self.module, path)
        self._changed()

    def _owned(self, value: Any) -> Tensor:
        try:
            tensor = torch.as_tensor(value).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise FxqError(f"A {type(value).__name__} is not a tensor, an array or a number.") from error
        is_numpy_default = tensor.dtype == torch.float64 and not isinstance(value, Tensor)
        return tensor.to(self.device, torch.float32 if is_numpy_default else tensor.dtype, copy=True)

    def _store(self, name: str, tensor: Tensor) -> Variable:
        path = storage.free_path(self.module, f"{name}_" if name in self.inputs else name)
        storage.put(self.module, path, tensor)
        with self.module.graph.inserting_after(wiring.last_input(self.module.graph)):
            node = self.module.graph.create_node("get_attr", path)
        node.meta.update(type=type_of(tensor), constant=True)
        self._changed()
        return Variable(self, node)

    def _assign(self, values: Mapping[Variable, Tensor]) -> None:
        """All at once, since a new shape of one may fit only the new shapes of the others. They are not copied."""
        if other := next((variable for variable in values if not variable.is_parameter), None):
            raise FxqError(f"{other.name!r} is not a parameter. Replace it with one from add_parameter.")
        tensors = {parameter: value.detach() for parameter, value in values.items()}
        types = {self._unwrap(parameter): type_of(tensor) for parameter, tensor in tensors.items()}
        if retyped := {node: kind for node, kind in types.items() if kind != node.meta["type"]}:
            wiring.rewire({}, retyped)
            self._changed()
        for parameter, tensor in tensors.items():
            if isinstance(old := parameter.value, nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=old.requires_grad and tensor.is_floating_point())
            storage.put(self.module, parameter.name, tensor)

    def _quantize(self, variable: Variable, quantizer: Quantizer, *context: Variable) -> Variable:
        """Add a `quantize` operation that nothing reads yet. `context` are its further inputs."""
        path = storage.free_path(self.module, f"quantizers.{variable._node.name}")
        storage.put(self.module, path, quantizer.to(self.device))
        node = wiring.create(
            self.module.graph, path, (tuple(self._unwrap([variable, *context])), {}), f"{variable._node.name}_q"
        )
        self._changed()
        return Variable(self, node)

    def _set_quantizer(self, node: Operation, quantizer: Quantizer) -> None:
        storage.put(self.module, str(node._node.target), quantizer.to(self.device))

    def _share(self, quantizer_node: Operation, other: Operation) -> None:
        """Make one `quantize` operation call the quantizer of another."""
        nodes = self.module.graph.find_nodes(op="call_module")
        if (old := quantizer_node._node.target) != other._node.target:
            for node in (node for node in nodes if node.target == old):
                node.target = other._node.target
            storage.drop(self.module, str(old))
            self._changed()

    def _subgraph(self, path: str) -> Graph:
        body = storage.get(self.module, path)
        kinds = {node.name: node.meta["type"] for node in body.graph.find_nodes(op="placeholder")}
        inputs = tuple(Input(name, getattr(kind, "shape", ()), kind.dtype, {}) for name, kind in kinds.items())
        results = tuple(node.name for node in wiring.nodes_in((body.graph.output_node().args, {})))
        arguments = Tree("dict", tuple(kinds), (Tree("leaf"),) * len(kinds))
        result = Tree("tuple", tuple(range(len(results))), (Tree("leaf"),) * len(results))
        names = tuple(f"output_{index}" for index in range(len(results)))
        signature = Signature(Parameters(tuple(kinds)), arguments, inputs, (), result, names)
        return Graph(copy.deepcopy(body), signature, path, self.name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, device=self.device))
        if probe.dtype != torch.float32:
            raise FxqError(
                f"A graph keeps the types that it was captured with. Convert the model to {probe.dtype} first."
            )
        super()._apply(fn, recurse)
        storage.retarget(self.module, probe.device)
        if not self._stale:  # the generated code names the device, and `torch.compile` cannot generate it
            self._stale = True
            self._compiled()
        return self
