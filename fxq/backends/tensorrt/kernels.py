"""Its one kernel for the two products of attention."""

from fxq.ir.layers import layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.onnx.kernels import LayerKernel
from fxq.planning.kernels import Match
from fxq.rewrite.pattern import Pattern

_INT8_HEADS, _LONGEST_INT8_SEQUENCE = (16, 32, 64), 512
_FLOAT8_HEADS = range(32, 257, 16)
_POINTWISE = ("add", "div", "masked_fill", "mul", "where")  # what it fuses between the first product and the softmax


def is_fused(query: Variable, values: Variable, format: Format) -> bool:
    """Whether there is one kernel for attention of these sizes. Without it, quantized products are slower."""
    if len(query.shape) != 4 or query.shape[-1] != values.shape[-1] or None in (*query.shape, *values.shape):
        return False
    if not format.element.is_uniform:
        return query.shape[-1] in _FLOAT8_HEADS
    return query.shape[-1] in _INT8_HEADS and max(query.shape[-2], values.shape[-2]) <= _LONGEST_INT8_SEQUENCE


def _products(first: Operation) -> tuple[Operation, Operation] | None:
    """The two of the attention that starts at `first`."""
    op = first.output.sole_consumer if first.type == "matmul" and not layers_of(first) else None
    while op and op.type in _POINTWISE:
        op = op.output.sole_consumer
    if not (op and op.type == "softmax" and op["dim"] in (-1, 3)):
        return None
    weights = node.output if (node := op.output.sole_consumer) and node.quantizer else op.output
    second = weights.sole_consumer
    is_product = second and second.type == "matmul" and second.inputs[0] == weights and not layers_of(second)
    return (first, second) if second and is_product else None


def _attention_of(product: Operation) -> tuple[Operation, Operation] | None:
    def by_product(graph: object) -> dict[Operation, tuple[Operation, Operation]]:
        pairs = filter(None, map(_products, product.graph.operations.values()))
        return {op: pair for pair in pairs for op in pair}

    return product.graph._derived(_attention_of, by_product).get(product)


class _AttentionProduct(LayerKernel):
    def _suits(self, match: Match, format: Format) -> bool:
        pair = _attention_of(match.root)
        return pair is not None and self._takes(format) and is_fused(pair[0].inputs[0], pair[1].inputs[1], format)


FUSED_ATTENTION = _AttentionProduct(
    "fused attention", Pattern("matmul", where=_attention_of), output="float", quantizes_inputs=True, takes_float8=True
)
