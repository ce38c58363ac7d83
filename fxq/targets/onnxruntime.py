"""ONNX Runtime, on the CPU."""

import math
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from fxq.ir.layers import Layer, layers_of
from fxq.ir.operators import AVERAGE_POOLS
from fxq.ir.views import Operation, Variable
from fxq.numerics.elements import two_to_a_byte
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import in_blocks
from fxq.planning.kernels import Kernel, Match, Operands, Situation, Writer
from fxq.rewrite.pattern import Rule
from fxq.targets.integer_forms import RULES as INTEGER_FORMS
from fxq.targets.runtime import RUNTIMES, Runtime
from fxq.targets.sessions import PlainSession, Session
from fxq.targets.shorthand import layer_pattern
from fxq.targets.target import Target

_INTEGER_NODES = ("QLinear", "QGemm", "QAttention", "MatMulInteger", "ConvInteger", "DynamicQuantizeM", "MatMulNBits")
_ROWS_FOR_AN_INPUT_IN_A_HEAD = 20


class _MatMulNBits(Kernel):
    """Unsigned weights in blocks, with 4-bit codes two to a byte. It rounds each block of its input to int8."""

    def _rounded_input(self, layer: Layer, weights: Format) -> Format | None:
        rows, inputs = layer.weight.shape[0], layer.weight.shape[-1]
        # The runtime reads a scale and a sum for each block. For a vocabulary, that is a good part of a token's time.
        block = weights.block or (64 if rows >= _ROWS_FOR_AN_INPUT_IN_A_HEAD * inputs and not inputs % 64 else 32)
        fits = layer.kind == "linear" and self._takes(weights) and block in (16, 32, 64, 128, 256)
        return Format(8, symmetric=True, granularity=block) if fits else None

    def _declines(self, operands: Operands) -> str | None:
        return None if operands.activations and operands.activations.block else "it is for weights alone"

    def _write_product(self, writer: Writer, layer: Layer, values: Any) -> Any:
        """Named outright, since the runtime would not find this kernel for a weight that is shared or tied."""
        quantizer, name, (rows, inputs), block = (
            layer.weight_quantizer,
            layer.weight.name,
            layer.weight.shape,
            _block(layer),
        )
        assert quantizer is not None
        format, grid_shape = quantizer.format, (rows, math.ceil(inputs / block))
        codes = _store_codes(writer, layer, block)
        # Stored for each block: unoptimized, the kernel gives wrong numbers for scales that a node computes.
        grid = [writer._store("scale", quantizer.scale.expand(grid_shape), name=name)]
        if not format.symmetric:
            grid.append(
                writer._store("zero_point", _packed(quantizer.zero_point.expand(grid_shape), format), "UINT8", name)
            )
        writer._annotate(codes, *grid)
        attrs: dict[str, Any] = {"K": inputs, "N": rows, "bits": _stored_bits(format), "block_size": block}
        # Level 4 rounds the input to int8, as simulated.
        return writer.node("MatMulNBits", values, codes, *grid, domain="com.microsoft", **attrs, accuracy_level=4)

    def _write_codes(self, writer: Writer, table: Layer, reader: Layer) -> Any:
        (rows, inputs), block = table.weight.shape, _block(reader)
        sizes = ([rows, -1], [0, 0], [rows, inputs])
        shape, start, end = (writer._store("sizes", torch.tensor(own), "INT64") for own in sizes)
        padded = writer.node("Reshape", _store_codes(writer, table, block), shape)
        return writer.node("Slice", padded, start, end) if inputs % block else padded


def _block(layer: Layer) -> int:
    return layer.input.quantizer.format.block  # type: ignore[union-attr,return-value]


def _stored_bits(format: Format) -> int:
    return 4 if format.bits <= 4 else 8


def _store_codes(writer: Writer, layer: Layer, block: int) -> Any:
    quantizer = layer.weight_quantizer
    assert quantizer is not None
    blocks = _packed(in_blocks(quantizer.codes(layer.weight.value).to(torch.int16), block), quantizer.format)
    return writer._store("codes", blocks, "UINT8", layer.weight.name)


def _packed(codes: Tensor, format: Format) -> Tensor:
    """Unsigned bytes along the last axis."""
    unsigned = codes + 2 ** (_stored_bits(format) - 1) if format.symmetric else codes
    return unsigned if _stored_bits(format) == 8 else two_to_a_byte(unsigned)


@dataclass(frozen=True, eq=False)
class _PatchProduct(Kernel):
    """A convolution whose windows tile its input, as a matrix product, whose integer kernel writes floats.

    One scale fits a patch embedding badly: most patches are faint, and a norm then amplifies their noise.
    """

    convolution: Kernel = field(kw_only=True)
    _unfolds = True

    def _refusal(self, match: Match, situation: Situation) -> str | None:
        if not match.layers[0].cuts_patches or situation.wants_integers(match.root):
            return "its windows overlap, or its output is quantized"
        return self.convolution._refusal(match, situation)


class _OnnxRuntime(Runtime):
    title, runs_here, has_float8, barrier = "ONNX Runtime", True, False, "Sum"
    kernel_names: ClassVar[Mapping[str, str]] = {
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

    def kernels(self, target: Target, listed: Sequence[Kernel]) -> list[Kernel]:
        own: list[Kernel] = [_MatMulNBits("MatMulNBits", layer_pattern("linear"), bits=8, output="float")]
        for kernel in listed:
            if (kernel.name, kernel.output) == (
                "QLinearConv",
                "quantized",
            ) and "linear" not in target.requantizing_layers:
                own.append(
                    _PatchProduct("integer MatMul of patches", kernel.pattern, output="float", convolution=kernel)
                )
        return own

    def integer_forms(self, target: Target) -> Sequence[Rule]:
        has_parts = {"add", "mul", "sigmoid", "leaky_relu", "adaptive_avg_pool2d"} <= set(target.integer_operators)
        return INTEGER_FORMS if has_parts and "conv" in target.requantizing_layers else ()

    def stored_format(self, format: Format) -> Format:
        """On x86, it leaves float whatever shares a signed activation."""
        return Format(format.bits) if format.element.is_uniform else format

    def guarded_inputs(self, op: Operation) -> list[Variable]:
        """It would quantize a float weight on its own, and give these operators kernels that compute something else."""
        fuses_wrongly = op.type == "softmax" or (op.type.startswith("avg_pool") and op["ceil_mode"])
        return op.inputs[:1] if fuses_wrongly else [own.input for own in layers_of(op) if not own.weight_quantizer]

    def takes_float_bias(self, shape: Any) -> bool:
        """With static shapes it makes a Gemm of a product and its bias, whose kernel needs an integer bias."""
        return shape is not None and shape.is_dynamic()

    def polish(self, graph: Any) -> None:
        """It would fuse an Add into SkipLayerNormalization, which is several times slower than its two parts."""
        for node in graph:
            is_residual = node.op_type == "Add" and not any(value and value.is_initializer() for value in node.inputs)
            if is_residual and [use.node.op_type for use in node.outputs[0].uses()] == ["LayerNormalization"]:
                node.op_type = "Sum"

    def checking_session(self, target: Target, path: Path) -> Session:
        """A file that counts on VNNI would saturate in the integer kernels of a CPU without it."""
        return OptimizingSession(path) if target.saturates_pairs or target.widest_weights < 8 else PlainSession(path)

    def may_lack(self, error: Exception, domains: Set[str]) -> bool:
        return not domains <= {"", "com.microsoft"}

    def _session(self, path: Path) -> Session:
        return OptimizingSession(path)


class OptimizingSession(PlainSession):
    _OPTIMIZATIONS = "ORT_ENABLE_ALL"

    @property
    def inputs(self) -> dict[str, list[Any]]:
        """Their shapes, by name."""
        return {described.name: described.shape for described in self._session.get_inputs()}

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        import onnx

        with tempfile.TemporaryDirectory() as folder:
            self._open(self._path, optimized := Path(folder, "optimized.onnx"))
            types = [node.op_type for node in onnx.load(optimized, load_external_data=False).graph.node]
        integer = Counter(type for type in types if type.startswith(_INTEGER_NODES))
        products = (type for type in types if any(word in type for word in ("Conv", "Gemm", "MatMul")))
        return integer, Counter(type for type in products if type not in integer)


RUNTIMES["onnxruntime"] = _OnnxRuntime()
ONNXRUNTIME = Target(
    "onnxruntime",
    schemes=None,
    requantizing_layers=["conv"],
    integer_operators=["add", "mul", "cat", *AVERAGE_POOLS, "sigmoid", "leaky_relu"],
    saturates_pairs=True,
    runtime="onnxruntime",
)
# Unlike the limit on pairs, 7 bits are safe in whatever order a kernel sums.
ONNXRUNTIME_AVX2 = replace(ONNXRUNTIME, name="onnxruntime-avx2", saturates_pairs=False, widest_weights=7)
ONNXRUNTIME_VNNI = replace(ONNXRUNTIME, name="onnxruntime-vnni", saturates_pairs=False)
