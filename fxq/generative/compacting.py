"""Last changes to a decoder for ONNX Runtime, which make its file smaller and each token faster."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fxq.onnx.writing import ANNOTATION

_PRODUCT, _ATTENTION = "MatMulNBits", "GroupQueryAttention"


def compact(model: ir.Model) -> None:
    for node in list(model.graph):
        if node.op_type == _ATTENTION:
            _join_projections(model.graph, node)
    products = {node: node.inputs[1] for node in model.graph if node.op_type == _PRODUCT}
    for node in products:
        _drop_zero_points(model.graph, node)
        _shrink_scales(model.graph, node)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    for node, codes in products.items():
        grid = zip(("SCALE_TENSOR", "ZERO_POINT_TENSOR"), node.inputs[2:], strict=False)
        codes.meta[ANNOTATION] = {role: value.name for role, value in grid if value}  # type: ignore[union-attr]


def _array(value: ir.Value | None) -> np.ndarray:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def _stored(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.ascontiguousarray(array), name=name)
    graph.register_initializer(value := ir.val(name, tensor.dtype, array.shape, const_value=tensor))
    return value


def _join_projections(graph: ir.Graph, attention: ir.Node) -> None:
    """The kernel takes queries, keys and values side by side, which one product can give."""
    products = [value.producer() for value in attention.inputs[:3] if value and len(value.uses()) == 1]
    alike = {
        (node.inputs[0], len(node.inputs), *(node.attributes.get_int(name) for name in ("bits", "block_size")))
        if node and node.op_type == _PRODUCT else None
        for node in products
    }  # fmt: skip
    if len(products) < 3 or len(alike) > 1 or None in alike:
        return
    first, *_ = nodes = [node for node in products if node]
    columns = list(zip(*(node.inputs[1:] for node in nodes), strict=True))
    stored = [_stored(graph, f"{column[0].name}_qkv", np.concatenate(list(map(_array, column)))) for column in columns]
    attributes: dict[str, Any] = {**first.attributes, "N": sum(node.attributes["N"].as_int() for node in nodes)}
    graph.insert_before(
        attention, joined := ir.node(_PRODUCT, [first.inputs[0], *stored], attributes, domain=first.domain)
    )
    for port, value in enumerate((joined.outputs[0], None, None)):
        attention.replace_input_with(port, value)
    graph.remove(nodes, safe=True)
    _forget(graph, (value for column in columns for value in column))


def _drop_zero_points(graph: ir.Graph, product: ir.Node) -> None:
    """Without loss, if the blocks are symmetric. The kernel's is 8, and (q - 7) * s is (15 - q - 8) * -s."""
    _, codes, scales, *rest = product.inputs
    if not (rest and codes and scales and product.attributes.get_int("bits") == 4 and len(codes.uses()) == 1):
        return
    pairs, sizes = _array(rest[0]), _array(scales)
    zero_points = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(sizes), -1)[:, : sizes.shape[1]]
    if np.isin(zero_points, (7, 8)).all():
        is_mirrored = zero_points == 7
        codes.const_value = ir.tensor(np.where(is_mirrored[..., None], ~_array(codes), _array(codes)), name=codes.name)
        product.replace_input_with(2, _stored(graph, str(scales.name), np.where(is_mirrored, -sizes, sizes)))
        product.replace_input_with(3, None)
        _forget(graph, [scales, *rest])


def _forget(graph: ir.Graph, stored: Iterable[ir.Value | None]) -> None:
    """At once, for the sake of memory."""
    for value in stored:
        if value and not value.uses():
            graph.initializers.pop(str(value.name), None)


def _shrink_scales(graph: ir.Graph, product: ir.Node) -> None:
    """Without loss. The runtime undoes it as it loads the file."""
    scales, name = _array(product.inputs[2]), str(product.inputs[2].name)  # type: ignore[union-attr]
    if (scales == scales[:, :1]).all():
        node = ir.node(
            "Expand", [_stored(graph, name, scales[:, :1]), _stored(graph, f"{name}_shape", np.array(scales.shape))]
        )
    elif np.abs(scales).max() <= np.finfo(np.float16).max and (scales.astype(np.float16) == scales).all():
        node = ir.node("Cast", [_stored(graph, name, scales.astype(np.float16))], {"to": ir.DataType.FLOAT})
    else:
        return
    # With optimizations off, the kernel gives zeros for stored codes beside computed scales, but not for computed ones.
    graph.insert_before(product, [codes := ir.node("Identity", [product.inputs[1]]), node])
    product.replace_input_with(1, codes.outputs[0])
    product.replace_input_with(2, node.outputs[0])
