"""Changes to an ONNX graph that steer it clear of what the NPU refuses or miscomputes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fxq.backends.qnn.rescaling import is_strided_depthwise


def steer_clear(graph: ir.Graph) -> None:
    known = set[ir.Value](graph.initializers.values())  # what the runtime folds
    for node in list(graph):
        inputs = [value for value in node.inputs if value]
        if node.op_type == "Shape" or known.issuperset(inputs):
            known.update(node.outputs if node.op_type != "DequantizeLinear" else ())
        elif node.op_type == "GatherND" and inputs[1] in known and not node.attributes.get_int("batch_dims", 0):
            _gather_from_flat(graph, node, *inputs)
        elif node.op_type == "Transpose" and _is_identity(node):  # the provider crashes on one next to a Gather
            node.outputs[0].replace_all_uses_with(inputs[0], replace_graph_outputs=True)
            graph.remove(node, safe=True)
        elif is_strided_depthwise(node) and 5 in node.attributes.get_ints("kernel_shape", ()):
            _pad_beforehand(graph, node, inputs[0])
        elif node.op_type == "LayerNormalization":
            _fold_16_rows(graph, node, inputs[0])
        elif node.op_type == "Add":
            for port, value in enumerate(inputs):
                if not ((source := value.producer()) and source.op_type == "DequantizeLinear"):
                    _repeat_for_batch(graph, node, port)


def _is_identity(transpose: ir.Node) -> bool:
    order = list(transpose.attributes.get_ints("perm", [1, 0]))
    return order == sorted(order)


def _gather_from_flat(graph: ir.Graph, node: ir.Node, data: ir.Value, indices: ir.Value) -> None:
    """GatherND, which transformers' masks use, takes no booleans and fails to compile for most integers."""
    if data.shape is None or indices.shape is None or data.shape.is_dynamic() or indices.shape.is_dynamic():
        return
    result, sizes, depth = node.outputs[0], data.shape.numpy(), indices.shape.numpy()[-1]
    strides = [math.prod(sizes[axis + 1 : depth]) for axis in range(depth)]
    add = functools.partial(_before, graph, node)
    steps = add("Mul", add("Mod", indices, sizes[:depth]), strides)
    rows = add("Gather", add("Reshape", data, [-1, *sizes[depth:]]), add("ReduceSum", steps, [-1], keepdims=0))
    rows.type, rows.shape = result.type, result.shape
    result.replace_all_uses_with(rows, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def _pad_beforehand(graph: ir.Graph, convolution: ir.Node, image: ir.Value) -> None:
    """At 16 bits, a filter of 5 taps reads something else than the zero point in part of its left border.

    The compiler folds a plain Pad back into the convolution. So the padded image gets a zero point that is one lower.
    """
    grid, pads = _16_bit_grid(image.producer()), list(convolution.attributes.get_ints("pads", ()))
    if any(pads) and grid and (zero_point := grid[1].const_value) is not None and zero_point.numpy():
        add, half = functools.partial(_before, graph, convolution), len(pads) // 2
        lower = ir.tensor(np.array(zero_point.numpy() - 1, np.uint16), name=f"{convolution.name}/zero_point")
        graph.register_initializer(stored := ir.val(lower.name, lower.dtype, (), const_value=lower))
        padded = add("Pad", image, [0, 0, *pads[:half], 0, 0, *pads[half:]])
        convolution.replace_input_with(0, _rounded(graph, convolution, padded, [grid[0], stored]))
        del convolution.attributes["pads"]


def _fold_16_rows(graph: ir.Graph, norm: ir.Node, rows: ir.Value) -> None:
    """At 16 bits, it miscomputes a product after a LayerNorm of exactly 16 rows. As 4 by 4 they come out right."""
    result, readers = norm.outputs[0], norm.outputs[0].consumers()
    if result.shape is None or result.shape.is_dynamic() or (1, 1, *result.shape)[-3:-1] != (1, 16):
        return
    shape = result.shape.numpy()
    if len(readers) == 1 and (before := _16_bit_grid(rows.producer())) and (after := _16_bit_grid(node := readers[0])):
        folded = _before(graph, norm, "Reshape", rows, [-1, 4, 4, shape[-1]])
        norm.replace_input_with(0, _rounded(graph, norm, folded, before))
        norm.attributes["axis"], result.shape = ir.AttrInt64("axis", -1), None
        node.replace_input_with(0, _before(graph, node, "Reshape", _rounded(graph, node, result, after), shape))


def _16_bit_grid(node: ir.Node | None) -> list[ir.Value]:
    """The scale and the zero point, if `node` converts to or from such codes."""
    is_conversion = node is not None and node.op_type in ("QuantizeLinear", "DequantizeLinear")
    grid = [operand for operand in node.inputs[1:] if operand] if node and is_conversion else []
    return grid if grid and grid[-1].dtype == ir.DataType.UINT16 else []


def _rounded(graph: ir.Graph, node: ir.Node, values: ir.Value, grid: Sequence[ir.Value]) -> ir.Value:
    return _before(graph, node, "DequantizeLinear", _before(graph, node, "QuantizeLinear", values, *grid), *grid)


def _repeat_for_batch(graph: ir.Graph, node: ir.Node, port: int) -> None:
    """In float16 it miscomputes a LayerNorm after the addition of a constant that the samples of a batch share."""
    constant, shape = node.inputs[port], node.outputs[0].shape
    if not (constant and constant.dtype == ir.DataType.FLOAT and shape is not None and shape.is_static()):
        return
    is_shared = (
        constant.shape is not None and len(shape) > 2 and list(constant.shape) in ([1, *shape[1:]], [*shape[1:]])
    )
    if is_shared and shape[0] != 1:
        one = _before(graph, node, "Reshape", constant, [1, *shape.numpy()[1:]])
        node.replace_input_with(port, _before(graph, node, "Concat", *[one] * shape.numpy()[0], axis=0))


def _before(
    graph: ir.Graph, node: ir.Node, type: str, *inputs: ir.Value | Sequence[int], **attributes: Any
) -> ir.Value:
    values = [
        operand
        if isinstance(operand, ir.Value)
        else _before(graph, node, "Constant", value=ir.tensor(np.array(operand, np.int64)))
        for operand in inputs
    ]
    graph.insert_before(node, added := ir.node(type, values, attributes, name=f"{node.name}/{type}"))
    return added.outputs[0]
