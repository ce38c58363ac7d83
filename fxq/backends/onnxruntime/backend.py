"""Its kernels, and the ways around its optimizer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fxq.backends.onnxruntime.decompositions import RULES, images
from fxq.backends.onnxruntime.kernels import MatMulNBits, PatchProduct
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.kernels import described_kernels, layer_pattern
from fxq.onnx.sessions import OptimizingSession, PlainSession
from fxq.planning.backend import Schemes
from fxq.planning.costs import Costs
from fxq.planning.kernels import Kernel
from fxq.planning.regions import integer_region, is_int8
from fxq.rewrite.pattern import Rule

_KERNEL_NAMES = {
    "conv": "QLinearConv",
    "linear": "integer MatMul",  # QGemm, MatMulIntegerToFloat or DynamicQuantizeMatMul, by rank and scheme
    "add": "QLinearAdd",
    "mul": "QLinearMul",
    "cat": "QLinearConcat",
    "avg_pool2d": "QLinearAveragePool",
    "adaptive_avg_pool2d": "QLinearGlobalAveragePool",
    "sigmoid": "QLinearSigmoid",
    "leaky_relu": "QLinearLeakyRelu",
}
_PARTS = {"add", "mul", "sigmoid", "leaky_relu", "adaptive_avg_pool2d"}  # what operators are decomposed into


class OnnxRuntime(OnnxBackend):
    runs_in_onnxruntime = folds_casts = _packs_weights = True
    barrier, _status = "Sum", "run on ONNX Runtime"
    costs = Costs.measured(__package__)

    def built_in_kernels(self) -> list[Kernel]:
        described = described_kernels(self.target, _KERNEL_NAMES, has_float8=False)
        patches = [
            PatchProduct("integer MatMul of patches", kernel.pattern, output="float", convolution=kernel)
            for kernel in described
            if (kernel.name, kernel.output) == ("QLinearConv", "quantized")
            and "linear" not in self.target.requantizing_layers
        ]
        return [MatMulNBits("MatMulNBits", layer_pattern("linear"), bits=8, output="float"), *patches, *described]

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        """Only where a decomposition spares a round trip to float. Anywhere else, the float operator is the faster."""
        if not (set(self.target.integer_operators) >= _PARTS and "conv" in self.target.requantizing_layers):
            return ()
        eligible = {op for op in images(graph) if is_int8(schemes[op])}
        rules = {found["op"]: rule for rule in RULES for found in rule.pattern.search(graph) if found["op"] in eligible}
        inside = integer_region(graph, self, schemes, {*rules, *self._spared(graph)}) if rules else set()

        def only_where_chosen(rule: Rule) -> Rule:
            return replace(rule, check=lambda op, **_: None if op in inside and rules.get(op) is rule else "no gain")

        return [only_where_chosen(rule) for rule in RULES if rule in rules.values()]

    def stored_format(self, format: Format) -> Format:
        """On x86, it leaves float whatever shares a signed activation."""
        return Format(format.bits) if format.element.is_uniform else format

    def guarded_inputs(self, op: Operation) -> list[Variable]:
        """It would quantize a float weight on its own, and give these operators kernels that compute something else."""
        fuses_wrongly = op.type == "softmax" or (op.type.startswith("avg_pool") and op["ceil_mode"])
        float_layers = () if op._choice.kernel else layers_of(op)
        return op.inputs[:1] if fuses_wrongly else [layer.input for layer in float_layers]

    def takes_float_bias(self, shape: Any) -> bool:
        """With static shapes it makes a Gemm of a product and its bias, whose kernel needs an integer bias."""
        return shape is not None and shape.is_dynamic()

    def steer_clear(self, graph: Any) -> None:
        """Sum is an Add that it fuses with nothing."""
        for node in graph:
            if node.op_type == "Add" and (_joins_norm(node) or _spoils_product(node)):
                node.op_type = "Sum"

    def checking_session(self, path: Path) -> Session:
        """A file that counts on VNNI would saturate in the integer kernels of a CPU without it."""
        is_portable = self.target.saturates_pairs or self.target.widest_weights < 8
        return OptimizingSession(path) if is_portable else PlainSession(path)

    def open(self, path: Path) -> Session:
        return OptimizingSession(path)


def _joins_norm(add: Any) -> bool:
    """Whether it would become SkipLayerNormalization, which is several times slower than its two parts."""
    is_residual = not any(value.is_initializer() for value in add.inputs)
    return is_residual and [use.node.op_type for use in add.outputs[0].uses()] == ["LayerNormalization"]


def _spoils_product(add: Any) -> bool:
    """Whether it would make a Gemm of an integer MatMul. That runs in float, unless it adds an int32 bias."""

    def sources(value: Any, type: str) -> Any:
        return node.inputs if (node := value.producer()) and node.op_type == type else ()

    for product, other in (add.inputs, add.inputs[::-1]):
        factors, bias, shape = sources(product, "MatMul"), sources(other, "DequantizeLinear"), product.shape
        is_integer = factors and all(sources(factor, "DequantizeLinear") for factor in factors)
        if is_integer and shape is not None and (len(shape) == 2 or shape.is_static()):
            return not (bias and bias[0].is_initializer() and bias[0].dtype.name == "INT32")
    return False
