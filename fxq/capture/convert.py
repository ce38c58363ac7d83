"""From an ExportedProgram to one flat fx graph. It shares the parameters' memory, and has copies of all else."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fxq._support.internals import OpOverload, expression_of
from fxq.capture.calls import LABEL
from fxq.capture.exporting import original
from fxq.capture.tensors import check_dense
from fxq.errors import FxqError
from fxq.ir import operators, schema, storage, wiring
from fxq.ir.types import type_of

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])
# For each region that only switches a mode, where its body stands among the arguments.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


@functools.lru_cache(maxsize=1024)
def is_user_file(filename: str) -> bool:
    return not (filename.startswith("<") or any(map(Path(filename).is_relative_to, _LIBRARY_FOLDERS)))


class Converter:
    """Copies a program. `prefix` is the path of the user's model within it.

    Attributes:
        module: the copy.
        has_autocast: whether a flattened region had changed types, so that the recorded ones no longer agree.
        shared_memory: the addresses of the parameters that it reads in place.
        module_types: the class of each module that made a call.
    """

    def __init__(self, program: ExportedProgram, prefix: str, device: torch.device) -> None:
        self._prefix, self._device = prefix, device
        self._stored: dict[tuple[Any, ...], fx.Node] = {}
        self.module = storage.new_module()
        self.has_autocast, self.shared_memory = False, set[int]()
        self.module_types: dict[str, list[str]] = {}

        sources = list(
            zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
        )
        values = {node: self._input(self.module, node) for spec, node in sources if spec.kind == InputKind.USER_INPUT}
        tensors = {**program.state_dict, **program.constants}
        for spec, node in sources:
            if node not in values and node.users:
                values[node] = self._tensor(str(spec.target), tensors.get(str(spec.target)), spec.kind)
        results = self._copy(program.graph_module, self.module, [values.get(node) for _, node in sources])
        by_kind = list(zip(program.graph_signature.output_specs, results, strict=True))
        returned = [result for spec, result in by_kind if spec.kind == OutputKind.USER_OUTPUT]
        output = self.module.graph.output(tuple(result for result in returned if isinstance(result, fx.Node)))
        needed = wiring.reachable(output, lambda node: node.all_input_nodes)
        for spec, _ in by_kind:
            if (
                spec.kind == OutputKind.BUFFER_MUTATION
                and self._stored.get(_identity(tensors[str(spec.target)])) in needed
            ):
                raise FxqError(
                    f"The model updates {self._path(str(spec.target))!r} on each call and its result depends on that. "
                    "Pass such state in and out as tensors."
                )

    def _path(self, path: str) -> str:
        return f"{path}.".removeprefix(self._prefix).removesuffix(".")

    def _input(self, module: fx.GraphModule, source: fx.Node) -> Any:
        if not isinstance(value := source.meta["val"], Tensor | torch.SymInt) and module is self.module:
            return value
        node = module.graph.placeholder(source.name)
        node.meta.update(type=type_of(value), constant=False)
        return node

    def _tensor(self, target: str, tensor: Any, kind: InputKind) -> fx.Node:
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise FxqError(f"{self._path(target)!r} is not a tensor with values. Load the model's weights first.")
        check_dense(self._path(target), tensor)
        if (key := _identity(tensor)) not in self._stored:  # tied weights stay one tensor
            source, is_parameter = original(tensor), kind == InputKind.PARAMETER
            is_shared = is_parameter and type(source) is nn.Parameter and not source.is_inference()
            # Unlike `detach`, `data` does not count the model's writes as the graph's.
            values = (source.data if is_shared else source.detach().clone()).to(self._device).contiguous()
            self.shared_memory.update([source.untyped_storage().data_ptr()] if is_shared else [])
            path = storage.free_path(self.module, self._path(target))
            storage.put(self.module, path, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
            node = self._stored[key] = self.module.graph.create_node("get_attr", path)
            node.meta.update(type=type_of(values), constant=True)
        return self._stored[key]

    def _copy(self, source: fx.GraphModule, into: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(source.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in source.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            name = getattr(node.target, "__name__", "")
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = storage.get(source, node.target)
            elif name in _REGIONS:
                self.has_autocast |= name == "wrap_with_autocast" and bool(args[2])
                values[node] = self._copy(args[_REGIONS[name]], into, args[_REGIONS[name] + 1 :])
            elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
                values[node] = args[0][args[1]]
            elif node.op == "call_function" and not name.startswith(("_assert", "sym_constrain")):
                values[node] = self._call(node, into, args, kwargs)
        raise AssertionError("an fx graph ends in an output")

    def _call(self, source: fx.Node, into: fx.GraphModule, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> fx.Node:
        target: Any = source.target
        args = tuple(self._body(into, arg) if isinstance(arg, fx.GraphModule) else arg for arg in args)
        if target is torch.ops.aten.squeeze.default and (axes := _axes_beside_the_batch(source)):
            target, args = torch.ops.aten.squeeze.dims, (args[0], axes)
        if isinstance(target, OpOverload):
            args, kwargs = schema.as_call(target, schema.by_name(target, args, kwargs))
        stack = [(self._path(path), str(kind)) for path, kind in source.meta.get("nn_module_stack", {}).values()]
        stack = [(path, kind) for path, kind in stack if not path.startswith("_empty_nn_module_stack")]
        self.module_types |= {path: [kind] for path, kind in stack}
        module = stack[-1][0] if stack else ""
        frames = re.findall(r'File "(.*?)", line (\d+)', source.meta.get("stack_trace") or "")
        lines = [f"{Path(file).name}:{line}" for file, line in frames if is_user_file(file)]
        if target is operator.getitem:
            name = f"{args[0].name}_{args[1]}"
        else:
            name = f"{module}_{operators.type_name(target).strip('_')}".lstrip("_").replace(".", "_")
        node = into.graph.create_node("call_function", target, args, dict(kwargs), name)
        node.meta.update(type=type_of(source.meta.get("val")), module=module, source=lines[-1] if lines else "")
        if (call := source.meta.get("custom", {}).get(LABEL)) is not None:
            node.meta["call"] = call
        return node

    def _body(self, into: fx.GraphModule, source: fx.GraphModule) -> fx.Node:
        body = storage.new_module()
        inputs = [self._input(body, node) for node in source.graph.find_nodes(op="placeholder")]
        body.graph.output(self._copy(source, body, inputs))
        storage.put(into, path := storage.free_path(into, "subgraph"), body)
        node = into.graph.create_node("get_attr", path)
        node.meta.update(type=None, constant=True)
        return node


def finish(module: fx.GraphModule) -> None:
    """Complete the copy, once it is free of mutation: drop what is unused, and find what is constant."""
    for inner in storage.graph_modules(module):
        for node in wiring.erase_unused(list(inner.graph.nodes)):
            if node.op == "get_attr":
                storage.drop(inner, str(node.target))
        for node in inner.graph.nodes:
            if node.op == "call_function":
                node.meta["constant"] = wiring.is_constant(node.target, (node.args, node.kwargs))
                wiring.unpack(node)


def _axes_beside_the_batch(squeeze: fx.Node) -> list[int]:
    """Those that a bare `squeeze()` removes. The layers after it need the batch axis also for a single sample."""
    shape = squeeze.all_input_nodes[0].meta["val"].shape
    dynamic = [axis for axis, size in enumerate(shape) if expression_of(size) is not None]
    ones = [axis for axis, size in enumerate(shape) if axis not in dynamic and size == 1]
    is_read = any(user.op != "output" for user in squeeze.users)
    return ones if is_read and dynamic == [0] and squeeze.meta["val"].dim() == len(shape) - len(ones) else []


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
