"""A quantized graph, rewritten to run on integers. Values stay codes from one kernel to the next."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from fxq._support.deferred import loaded
from fxq._support.precision import without_autocast
from fxq.backends.pytorch import operators
from fxq.backends.pytorch.layers import (
    Decode,
    Grid,
    IntegerAdd,
    IntegerConvolution,
    IntegerTable,
    Packer,
    Unpack,
    fits_bytes,
    integer_layer,
)
from fxq.backends.pytorch.siblings import join_siblings
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.operators import PASSING
from fxq.ir.views import Operation, Variable
from fxq.modules.fixed_types import FixedTypes
from fxq.numerics.quantizers import BiasQuantizer, DynamicQuantizer

# These have no kernel for bytes, or a slow one.
_PASSING_BYTES = frozenset(type for type in PASSING if not type.startswith(("max_pool", "upsample")))
_aten = torch.ops.aten


class IntegerModel(FixedTypes):
    """Called like the model that it came from. It keeps the types that that was captured with, under autocast too."""

    def __init__(self, graph: Graph, pack: Packer) -> None:
        super().__init__()
        self.module, self._signature = _Rewriter(graph, pack).run(), graph._signature

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._signature.flatten(self._signature.parameters.bind(args, kwargs))
        with without_autocast():
            outputs = self.module(*inputs)
        return self._signature.result.build(out.contiguous() if isinstance(out, Tensor) else out for out in outputs)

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
    def __init__(self, graph: Graph, pack: Packer) -> None:
        self._graph, self._pack, self._module = graph, pack, storage.new_module()
        self._floats: dict[Variable, Any] = {}
        self._codes: dict[Variable, fx.Node] = {}
        self._fused: set[Operation] = set()

    def run(self) -> fx.GraphModule:
        nodes = self._module.graph
        self._floats = {own: nodes.placeholder(own._names[0]) for own in self._graph.inputs.values()}
        for op in self._graph.operations.values():
            is_stored = (
                op.quantizer
                and op.inputs[0].is_constant
                and (layers := op.output.consumers)
                and all(map(layers_of, layers))
            )
            if op not in self._fused and not is_stored:
                self._operation(op)
        nodes.output(tuple(map(self._float, self._graph.outputs.values())))
        join_siblings(self._module)
        self._module.recompile()
        return self._module

    def _operation(self, op: Operation) -> None:
        layers, first = [own for own in layers_of(op) if own.weight_quantizer], next(iter(op.inputs), None)
        if first and fits_bytes(op.quantizer):
            self._codes[op.output] = self._call(op, Grid(op._operator, overwrites=_is_spent(first)), self._float(first))
        elif first and op.quantizer:
            # A dynamic one is left to the layers that read it.
            is_dynamic, values = isinstance(op.quantizer, DynamicQuantizer), self._float(first)
            is_left = is_dynamic and (op._operator.format.block or all(own.type == "linear" for own in op.children))
            self._floats[op.output] = values if is_left else self._call(op, copy.deepcopy(op.quantizer), values)
        elif layers and self._layer(layers[0]):
            pass
        elif first in self._codes and op.type in (*_PASSING_BYTES, "max_pool2d"):
            pooling = operators.int8_max_pool if op.type == "max_pool2d" else None
            self._codes |= self._copy(op, lambda own: self._codes[own] if own == first else self._float(own), pooling)
        elif not (op.type == "add" and self._addition(op)):
            self._floats |= self._copy(op, self._float, _in_place(op))

    def _layer(self, layer: Layer) -> bool:
        op, source = layer.op, layer.input
        if layer.kind == "embedding":
            weight, shares = self._pack(layer)
            self._floats[op.output] = self._call(op, IntegerTable(weight, shares=shares), self._float(source))
            return True
        is_dynamic = isinstance(source.quantizer, DynamicQuantizer)
        if (module := integer_layer(layer, self._pack, rounds_input=is_dynamic)) is None:
            return False
        values = self._codes.get(source) or self._float(source)
        if isinstance(module, IntegerConvolution) and module.runs_on_int8 and (site := self._requantizer(op)):
            module.output, module.relu = Grid(site._operator), site.inputs[0] != op.output
            self._codes[site.output] = self._call(op, module, values)
        else:
            self._floats[op.output] = self._call(op, module, values)
        return True

    def _addition(self, op: Operation) -> bool:
        is_plain = len(op.inputs) == 2 and op["alpha"] == 1 and all(own in self._codes for own in op.inputs)
        if not (is_plain and (site := self._requantizer(op))):
            return False
        quantizers: Any = [own.quantizer for own in (*op.inputs, site.output)]
        module = IntegerAdd(quantizers, relu=site.inputs[0] != op.output)
        self._codes[site.output] = self._call(op, module, *(self._codes[own] for own in op.inputs))
        return True

    def _requantizer(self, op: Operation) -> Operation | None:
        """The quantizer that alone reads `op`, perhaps through a ReLU. The kernel then stands for these too."""
        way = [op.output.sole_consumer]
        if way[0] and way[0].type == "relu":
            way.append(way[0].output.sole_consumer)
        if not (way[-1] and fits_bytes(way[-1].quantizer)):
            return None
        self._fused.update(filter(None, way))
        return way[-1]

    def _float(self, variable: Variable) -> Any:
        if variable not in self._floats:
            site = variable.producer
            if site and variable in self._codes:
                self._floats[variable] = self._call(site, Decode(variable.quantizer), self._codes[variable])  # type: ignore[arg-type]
            elif site and isinstance(site.quantizer, BiasQuantizer):
                self._floats[variable] = self._stored(site.name, site.quantizer(site.inputs[0].value))
            elif site:
                weight, shares = self._pack(
                    next(own for op in site.children for own in layers_of(op) if op.inputs[own.weight_port] == variable)
                )
                self._floats[variable] = self._call(site, Unpack(weight, shares=shares))
            else:
                self._floats[variable] = self._stored(variable.name, variable.value)
        return self._floats[variable]

    def _copy(self, op: Operation, read: Callable[[Variable], Any], function: Any = None) -> dict[Variable, Any]:
        def stored(value: Any) -> Any:
            return self._stored("subgraph", value) if isinstance(value, fx.GraphModule) else value

        args, kwargs = fx.node.map_aggregate(op._call(read), stored)
        node = self._module.graph.call_function(function or op._operator, tuple(args), dict(kwargs))
        return {own: getattr(result, "node", result) for own, result in op._results(fx.Proxy(node)).items()}

    def _stored(self, name: str, value: Any) -> fx.Node:
        own = (
            loaded(value).detach().clone(memory_format=torch.contiguous_format)
            if isinstance(value, Tensor)
            else copy.deepcopy(value)
        )
        storage.put(self._module, path := storage.free_path(self._module, name), own)
        return self._module.graph.get_attr(path)

    def _call(self, op: Operation, module: nn.Module, *args: Any) -> fx.Node:
        storage.put(self._module, path := storage.free_path(self._module, f"kernels.{op.name}"), module)
        return self._module.graph.call_module(path, args)
