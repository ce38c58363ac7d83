"""Simulating the sums of an integer linear layer exactly.

A float product sums in an order that depends on the threads and the batch. Its last bits then move a few of the next
quantizer's codes, and within some layers the whole rounding error is drawn anew. An integer kernel's sum is a whole
number, so rounding the float one to that gives the kernel's very bits.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch.nn.functional as F
from torch import Tensor, fx

from fxq._support.products import fast_linear
from fxq.ir.views import Operation, Owner, quantizer_node_of
from fxq.numerics.formats import round_through
from fxq.numerics.quantizers import ActivationQuantizer, StaticQuantizer, WeightQuantizer


def summing_quantizer_nodes(op: Operation) -> list[Operation]:
    """For a linear layer that reads two quantizers, these."""
    nodes = [quantizer_node_of(op["input"]), op["weight"].producer] if op.type == "linear" else []
    found = [node for node in nodes if node and node.quantizer]
    return found if len(found) == 2 else []


def exact_linear(source: object, rounding: object, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`source` and `rounding` are the quantizers of its input and weight."""
    if not (_gives_bytes(source, ActivationQuantizer) and _gives_bytes(rounding, WeightQuantizer)):
        return F.linear(input, weight, bias)
    step, sums = source.scale * rounding.scale.flatten(), fast_linear(input, weight)
    sums = round_through(sums / step) * step if sums.requires_grad else sums.div_(step).round_().mul_(step)
    return sums if bias is None else sums.add_(bias)


def exact_forward(graph: Owner) -> Callable[..., Any]:
    """The code of the graph's module, with `exact_linear`. It takes the module first, and so serves copies too."""
    nodes, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    nodes.output(nodes.graph_copy(graph.module.graph, copies))
    for op in graph.operations.values():
        if quantizer_nodes := summing_quantizer_nodes(op):
            with nodes.inserting_before(node := copies[op._node]):
                quantizers = [nodes.get_attr(str(quantizer_node._node.target)) for quantizer_node in quantizer_nodes]
            node.target, node.args = exact_linear, (*quantizers, *node.args)
    return type(fx.GraphModule(graph.module, nodes)).forward


def _gives_bytes(quantizer: object, kind: type[StaticQuantizer]) -> TypeGuard[StaticQuantizer]:
    return isinstance(quantizer, kind) and quantizer.format.element.integer_bits <= 8 and not quantizer.format.block
