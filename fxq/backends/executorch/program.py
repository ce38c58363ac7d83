"""A quantized graph as a module that calls the Q and DQ operators which ExecuTorch knows."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq.backends.executorch.costs import is_delegated
from fxq.backends.executorch.sizes import checking_sizes
from fxq.backends.executorch.spellings import as_image, as_sequence, spelled
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of, layers_of, unquantized
from fxq.ir.operators import CLAMPS
from fxq.ir.plan import Plan
from fxq.ir.queries import changes_no_code, locate
from fxq.ir.signature import Signature
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

ORIGIN = "fxq_origin"  # in a node's custom metadata, which lowering keeps

_decomposed, _torchao = torch.ops.quantized_decomposed, torch.ops.torchao
_INT8 = (-128, 127, torch.int8)
_EPS = torch.finfo(torch.float32).eps
_ON_IMAGES = {"conv1d": torch.conv2d, "conv_transpose1d": torch.conv_transpose2d}
_ALONG_ONE_ROW = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}


def as_module(graph: Graph, plan: Plan[Any], signature: Signature) -> fx.GraphModule:
    """It takes the inputs of `signature` in order. Import ExecuTorch first, which defines the operators."""
    return _Builder(plan).module(graph, signature)


class _Builder:
    """A value with a calibrated scale is held as its int8 codes. Each reader dequantizes it anew, as kernels must."""

    def __init__(self, plan: Plan[Any]) -> None:
        self._plan, self._nodes = plan, fx.Graph()
        self._stored: dict[str, Tensor | nn.Module] = {}
        self._values: dict[Variable, fx.Node] = {}
        self._op: Operation | None = None  # that is being written

    def module(self, graph: Graph, signature: Signature) -> fx.GraphModule:
        inputs = [self._nodes.placeholder(f"input_{index}") for index in range(len(graph.inputs))]
        self._values.update(zip(graph.inputs.values(), inputs, strict=True))
        for self._op in graph.operations.values():
            self._add(self._op)
        self._op = None
        outputs = list(map(self.read, graph.outputs.values()))
        first = next(index for index, output in enumerate(graph.outputs.values()) if output.is_tensor)
        outputs[first] = self.call(checking_sizes(signature), outputs[first], inputs)
        self._nodes.output(tuple(outputs))
        return fx.GraphModule(self._stored, self._nodes)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        args = fx.node.map_aggregate(args, lambda item: self._attribute(item) if isinstance(item, nn.Module) else item)
        node = self._nodes.call_function(function, args, kwargs)
        node.meta["custom"] = {ORIGIN: locate(self._op)} if self._op else {}
        return node

    def constant(self, value: Tensor) -> fx.Node:
        """A contiguous copy, since the delegate stores a tensor's storage as it lies. The file merges equal ones."""
        return self._attribute(value.detach().clone(memory_format=torch.contiguous_format))

    def read(self, variable: Variable) -> fx.Node:
        if unquantized(variable).is_parameter:
            return self.constant(_stored_value(variable))
        if not isinstance(quantizer := variable.quantizer, ActivationQuantizer):
            return self._values[variable]
        values = self._dequantized(self._values[variable], quantizer)
        if not (op := self._op) or op.quantizer or self._plan[op].kernel:
            return values
        # The partitioner would put a float operator between DQ and Q on integers. The delegate drops this copy again.
        values = self.call(torch.clone, values)
        if len(variable.shape) == 4 and not (is_delegated(op) or passes_scale(op)):
            # Parts of it may stay inside. If one DQ serves them and the rest, the delegate mixes up their layouts.
            return self.call(torch.mul, values, self.constant(torch.ones(1, 1, 1, 1)))
        return values

    def on_scale_of(self, source: Variable, values: fx.Node) -> fx.Node:
        """For a float operator to read."""
        is_calibrated = isinstance(source.quantizer, ActivationQuantizer)
        return self.call(torch.clone, self._rounded(values, source.quantizer)) if is_calibrated else values

    def _attribute(self, value: Tensor | nn.Module) -> fx.Node:
        self._stored[name := f"constant_{len(self._stored)}"] = value
        return self._nodes.get_attr(name)

    def _add(self, op: Operation) -> None:
        if op.quantizer and op.inputs[0].is_parameter:
            return  # each reader stores its own
        if op.quantizer:
            self._values[op.output] = self._quantizer(op)
            return
        choice = self._plan[op]
        if choice.kernel and op.type == "embedding":
            result = self._lookup(layers_of(op)[0])
        elif (layer := layer_of(op)) and layer.weight.is_parameter:
            result = self._layer(layer)
        elif op.type in CLAMPS and len(choice.operations) > 1:
            result = self._fused_clamp(op)
        else:
            result = spelled(self, op) or self._as_it_is(op)
        for output, place in op._results(_Place()).items():
            value = functools.reduce(functools.partial(self.call, operator.getitem), place.indices, result)
            is_codes = passes_scale(op) and isinstance(output.quantizer, ActivationQuantizer)
            self._values[output] = self._quantized(value, output.quantizer) if is_codes else value

    def _as_it_is(self, op: Operation) -> fx.Node:
        args, kwargs = op._call(self.read)
        return self.call(op._operator, *args, **kwargs)

    def _quantizer(self, node: Operation) -> fx.Node:
        values, quantizer = self.read(node.inputs[0]), node._operator
        if isinstance(quantizer, ActivationQuantizer) and _fits_int8(quantizer.format):
            return self._quantized(values, quantizer)
        if isinstance(quantizer, DynamicQuantizer) and all(self._plan[op].kernel for op in node.children):
            return values  # each layer rounds them itself
        raise FxqError(
            f"XNNPACK has no kernel for {quantizer.format}, which {locate(next(iter(node.children), node))} reads. "
            "Quantize with target='executorch'."
        )

    def _quantized(self, values: fx.Node, quantizer: Any) -> fx.Node:
        return self.call(_decomposed.quantize_per_tensor.default, values, *_scale_and_zero_point(quantizer), *_INT8)

    def _dequantized(self, codes: fx.Node, quantizer: Any) -> fx.Node:
        return self.call(_decomposed.dequantize_per_tensor.default, codes, *_scale_and_zero_point(quantizer), *_INT8)

    def _rounded(self, values: fx.Node, quantizer: Any) -> fx.Node:
        return self._dequantized(self._quantized(values, quantizer), quantizer)

    def _fused_clamp(self, op: Operation) -> fx.Node:
        """Rounding keeps the order of values, so one that the range does not imply can follow the kernel's own Q."""
        source = op.inputs[0]
        if changes_no_code(op):
            return self.read(source)
        self._values[source] = self.on_scale_of(op.children[0].output, self.read(source))
        return spelled(self, op) or self._as_it_is(op)

    def _lookup(self, table: Layer) -> fx.Node:
        stored = self.constant(_codes(table)), self.constant(table.weight_quantizer.scale.flatten())  # type: ignore[union-attr]
        indices = self.call(torch.Tensor.long, self.read(table.input))
        return self.call(_decomposed.embedding_byte.default, *stored, None, -128, 127, indices)

    def _layer(self, layer: Layer) -> fx.Node:
        """A sequence becomes an image, since the delegate would not take one with two dynamic axes."""
        op, x, source = layer.op, self.read(layer.input), layer.input.quantizer
        choice, function, settings = self._plan[op], op._operator, dict(op.attrs)
        values = _codes(layer) if choice.kernel else _stored_value(op["weight"])
        if is_sequence := op.type in _ON_IMAGES:
            function, x, values = _ON_IMAGES[op.type], self.call(as_image, x), values.unsqueeze(2)
            x = self._rounded(x, source) if choice.requantizes else x
            settings |= {name: [first, *op[name]] for name, first in _ALONG_ONE_ROW.items() if name in settings}
        if choice.kernel and not choice.requantizes:
            x = self.call(_rounded_tokens if layer.kind == "linear" else _rounded_image, x)
        weight = self._weight(values, layer.weight_quantizer) if choice.kernel else self.constant(values)
        result = self.call(function, x, weight, op["bias"] and self.read(op["bias"]), **settings)
        if is_sequence and choice.requantizes:
            result = self._rounded(result, op.graph.operations[choice.operations[-1]].children[0].quantizer)
        return self.call(as_sequence, result) if is_sequence else result

    def _weight(self, codes: Tensor, quantizer: Any) -> fx.Node:
        format, stored = quantizer.format, self.constant(codes)
        if format.granularity == "tensor":
            return self.call(_decomposed.dequantize_per_tensor.default, stored, float(quantizer.scale), 0, *_INT8)
        scales = quantizer.scale if format.block else quantizer.scale.flatten()
        grid = self.constant(scales), self.constant(torch.zeros_like(scales, dtype=torch.int8))
        if format.block:
            ends = format.lowest, format.highest
            return self.call(_torchao.dequantize_affine.default, stored, [1, format.block], *grid, torch.int8, *ends)
        return self.call(_decomposed.dequantize_per_channel.default, stored, *grid, quantizer.axis, *_INT8)


def _stored_value(variable: Variable) -> Tensor:
    """Of a parameter, or of its quantizer's output."""
    value = unquantized(variable).value
    return variable.quantizer(value) if variable.quantizer else value


def _codes(layer: Layer) -> Tensor:
    return layer.weight_quantizer.codes(layer.weight.value).to(torch.int8)  # type: ignore[union-attr]


def _fits_int8(format: Format) -> bool:
    return format.element.integer_bits == format.bits == 8 and format.rounding == "half_even"


def _scale_and_zero_point(quantizer: ActivationQuantizer) -> tuple[float, int]:
    """XNNPACK's codes are signed."""
    return float(quantizer.scale), int(quantizer.zero_point) - 128 - quantizer.format.lowest


def _rounded_tokens(x: Tensor) -> Tensor:
    row, integers = [*[1] * (x.dim() - 1), x.shape[-1]], (torch.int8, -128, 127)
    grid = _torchao.choose_qparams_affine(x, "ASYMMETRIC", row, *integers, _EPS, torch.float32, torch.int8)
    return _torchao.dequantize_affine(_torchao.quantize_affine(x, row, *grid, *integers), row, *grid, *integers)


def _rounded_image(x: Tensor) -> Tensor:
    """These operators speak of one scale, but the delegate finds those of `dynamic_format`.

    It changes the layout at the wrong place unless the image is channels-last already, which the pool makes it.
    """
    x = torch.max_pool2d(x, [1, 1])
    grid = _decomposed.choose_qparams.tensor(x, -128, 127, _EPS, torch.int8)
    codes = _decomposed.quantize_per_tensor.tensor(x, *grid, *_INT8)
    return _decomposed.dequantize_per_tensor.tensor(codes, *grid, *_INT8)


@dataclass(frozen=True)
class _Place:
    """Where an output stands within an operator's result."""

    indices: tuple[int, ...] = ()

    def __getitem__(self, index: int) -> "_Place":
        return _Place((*self.indices, index))
