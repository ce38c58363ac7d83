"""What llama.cpp computes on weights in blocks, and their size."""

from fxq.backends.gguf.blocks import BLOCK, BLOCK_TYPES, block_bytes
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel, Operands
from fxq.planning.schemes import Scheme
from fxq.planning.sizes import Sizes
from fxq.planning.work import size
from fxq.rewrite.pattern import Pattern

_ROUNDED_INPUT = Format(8, symmetric=True, granularity=BLOCK)


class _BlockKernel(Kernel):
    """A product rounds each block of its input to int8."""

    def _rounded_input(self, layer: Layer, weights: Format) -> Format | None:
        return _ROUNDED_INPUT if layer.kind == "linear" else None

    def _declines(self, operands: Operands) -> str | None:
        is_rounded = operands.activations == _ROUNDED_INPUT
        return super()._declines(Operands(operands.weights, None) if is_rounded else operands)


def _check_rows(op: Operation) -> str | None:
    [layer] = layers_of(op)
    return f"its rows are no multiple of {BLOCK} long" if layer.weight.shape[-1] % BLOCK else None


class BlockSizes(Sizes):
    def weight(self, layer: Layer, format: Format) -> float:
        return size(layer.weight) / BLOCK * block_bytes(format)


def _kernel(name: str, operator: str) -> Kernel:
    pattern, schemes = Pattern(operator, name="op", where=layers_of), list(map(Scheme, BLOCK_TYPES.values()))
    return _BlockKernel(name, pattern, schemes=schemes, check=_check_rows, output="float")


KERNELS = _kernel("mul_mat", "linear"), _kernel("get_rows", "embedding")
