"""A quantized graph, rewritten to run on the kernels of its plan. Values stay codes from one kernel to the next."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from fxq._support.deferred import loaded
from fxq._support.precision import without_autocast
from fxq.backends.pytorch import operators
from fxq.backends.pytorch.kernels import ADDITION, PASSING_CODES
from fxq.backends.pytorch.layers import Dequantize, IntegerAdd, IntegerLayers, Quantize, gives_codes
from fxq.backends.pytorch.siblings import join_siblings
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import layers_of
from fxq.ir.views import Operation, Variable
from fxq.modules.fixed_types import FixedTypes
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, DynamicQuantizer

_aten = torch.ops.aten


class IntegerModel(FixedTypes):
    """Called like the model that it came from. It keeps the types that that was captured with, under autocast too."""

    def __init__(self, graph: Graph, layers: IntegerLayers) -> None:
        super().__init__()
        self.module, self._signature = _Rewriter(graph, layers).run(), graph._signature

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # By this keyword, transformers and diffusers give their records as tuples.
        signature = self._signature
        is_record = hasattr(signature.result.cls, "to_tuple") and "return_dict" not in signature.arguments.keys
        gives_tuple = is_record and kwargs.pop("return_dict", None) is False
        result = signature.call(self._run, args, kwargs)
        return result.to_tuple() if gives_tuple else result

    def _run(self, inputs: list[Tensor]) -> list[Any]:
        with without_autocast():
            outputs = self.module(*inputs)
        return [out.contiguous() if isinstance(out, Tensor) else out for out in outputs]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        storage.retarget(self.module, next(self.buffers()).device)
        return self


def _is_spent(variable: Variable) -> bool:
    """Whether its one reader may overwrite it, which is faster than filling other memory."""
    op = variable.producer
    is_fresh = op is not None and op.type in ("linear", "layer_norm", "gelu", "add", "sub", "mul")
    return is_fresh and variable.is_tensor and len(variable.uses) == 1 and not variable.is_output


def _in_place(op: Operation) -> Any:
    if op._operator not in _IN_PLACE or not (isinstance(first := op["self"], Variable) and _is_spent(first)):
        return None
    return _IN_PLACE[op._operator] if first.dtype == op.output.dtype else None


def _add(first: Tensor, second: Any, **settings: Any) -> Tensor:
    return (first.add_ if _has_room(first, second) else first.add)(second, **settings)


def _sub(first: Tensor, second: Any, **settings: Any) -> Tensor:
    return (first.sub_ if _has_room(first, second) else first.sub)(second, **settings)


def _mul(first: Tensor, second: Any) -> Tensor:
    return (first.mul_ if _has_room(first, second) else first.mul)(second)


def _has_room(first: Tensor, second: Any) -> bool:
    """Whether the result has the shape of `first`. The example cannot tell: an axis of size 1 may broadcast later."""
    if torch.compiler.is_compiling():  # which would take each size that is compared as fixed
        return False
    sizes = getattr(second, "shape", ())
    pairs = zip(reversed(sizes), reversed(first.shape), strict=False)
    return len(sizes) <= first.dim() and all(size in (1, room) for size, room in pairs)


_IN_PLACE = {
    _aten.add.Tensor: _add,
    _aten.sub.Tensor: _sub,
    _aten.mul.Tensor: _mul,
    _aten.gelu.default: _aten.gelu_.default,
}


class _Rewriter:
    def __init__(self, graph: Graph, layers: IntegerLayers) -> None:
        self._graph, self._layers, self._module = graph, layers, storage.new_module()
        self._floats: dict[Variable, Any] = {}
        self._codes: dict[Variable, fx.Node] = {}

    def run(self) -> fx.GraphModule:
        nodes = self._module.graph
        self._floats = {variable: nodes.placeholder(variable._names[0]) for variable in self._graph.inputs.values()}
        for op in self._graph.operations.values():
            (self._quantizer if op.quantizer else self._operation)(op)
        nodes.output(tuple(map(self._float, self._graph.outputs.values())))
        self._layers.joined = join_siblings(self._module)
        self._module.recompile()
        return self._module

    def _quantizer(self, op: Operation) -> None:
        [source], quantizer = op.inputs, op._operator
        if op.output in self._codes or (source.is_constant and op.children and all(map(layers_of, op.children))):
            return  # a kernel writes these codes, or stores them
        values = self._float(source)
        if gives_codes(quantizer):
            self._codes[op.output] = self._call(op, Quantize(quantizer, overwrites=_is_spent(source)), values)
        elif isinstance(quantizer, DynamicQuantizer) and (
            quantizer.format.has_integer_blocks or all(reader.type == "linear" for reader in op.children)
        ):
            self._floats[op.output] = values  # the layers that read it round it themselves
        else:
            self._floats[op.output] = self._call(op, copy.deepcopy(quantizer), values)

    def _operation(self, op: Operation) -> None:
        choice, first = self._layers.plan[op.name], next(iter(op.inputs), None)
        if op.name != choice.operations[0]:  # a fused ReLU
            return
        last, layer = self._graph.operations[choice.operations[-1]], next(iter(layers_of(op)), None)
        output: Any = last.children[0].output if choice.requantizes else None
        if choice.kernel == ADDITION.name:
            addition = IntegerAdd([*op.inputs, output], relu=last != op)
            self._codes[output] = self._call(op, addition, *(self._codes[variable] for variable in op.inputs))
        elif layer and (module := self._layers.layer(layer)):
            values = self._codes.get(layer.input) or self._float(layer.input)
            if isinstance(getattr(module, "input", None), ActivationQuantizer):  # the graph has applied it already
                module.input = None
            if output:
                module.output, module.relu = Quantize(output.quantizer), last != op
            (self._codes if output else self._floats)[output or op.output] = self._call(op, module, values)
        elif first in self._codes and op.type in PASSING_CODES:
            pooling = operators.int8_max_pool if op.type == "max_pool2d" else None
            self._codes |= self._copy(op, lambda read: self._codes.get(read) or self._float(read), pooling)
        else:
            self._floats |= self._copy(op, self._float, _in_place(op))

    def _float(self, variable: Variable) -> Any:
        if variable not in self._floats:
            op = variable.producer
            if op is None:
                node = self._stored(variable.name, variable.value)
                self._layers.floats[variable] = functools.partial(storage.get, self._module, node.target)
            elif variable in self._codes:
                node = self._call(op, Dequantize(variable.quantizer), self._codes[variable])  # type: ignore[arg-type]
            elif isinstance(op.quantizer, BiasQuantizer):
                node = self._stored(op.name, op.quantizer(op.inputs[0].value))
            else:
                layers = (layer for reader in op.children for layer in layers_of(reader))
                layer = next(layer for layer in layers if layer.op.inputs[layer.weight_port] == variable)
                node = self._call(op, self._layers.weight(layer))
            self._floats[variable] = node
        return self._floats[variable]

    def _copy(self, op: Operation, read: Callable[[Variable], Any], function: Any = None) -> dict[Variable, Any]:
        def stored(value: Any) -> Any:
            return self._stored("subgraph", copy.deepcopy(value)) if isinstance(value, fx.GraphModule) else value

        args, kwargs = fx.node.map_aggregate(op._call(read), stored)
        node = self._module.graph.call_function(function or op._operator, tuple(args), dict(kwargs))
        return {output: getattr(result, "node", result) for output, result in op._results(fx.Proxy(node)).items()}

    def _stored(self, name: str, value: Any) -> fx.Node:
        if isinstance(value, Tensor):
            value = loaded(value).detach().clone(memory_format=torch.contiguous_format)
        storage.put(self._module, path := storage.free_path(self._module, name), value)
        return self._module.graph.get_attr(path)

    def _call(self, op: Operation, module: nn.Module, *args: Any) -> fx.Node:
        storage.put(self._module, path := storage.free_path(self._module, f"kernels.{op.name}"), module)
        return self._module.graph.call_module(path, args)
