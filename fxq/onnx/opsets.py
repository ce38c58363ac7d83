"""Older opsets, for older runtimes. PyTorch's exporter goes down to 18."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fxq.errors import FxqError, first_line
from fxq.ir.graph import Graph
from fxq.numerics.formats import Format

LOWEST_TRANSLATED = 18
IR_VERSIONS = {13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10}


def check_opset(graph: Graph, opset: int, *, has_qdq: bool) -> None:
    if type(opset) is not int or opset not in IR_VERSIONS:
        raise FxqError(f"Unknown opset {opset!r}. Valid: {min(IR_VERSIONS)} to {max(IR_VERSIONS)}.")
    formats = {format for module in graph.modules() if (format := getattr(module, "format", None))} if has_qdq else ()
    if (format := max(formats, key=_first_opset, default=None)) and (needed := _first_opset(format)) > opset:
        raise FxqError(f"ONNX has no {format} in opset {opset}. Use opset={needed}, or the scheme w8a8.")


def _first_opset(format: Format) -> int:
    return max(format.element.first_opset, 21 if format.block else 0)


def downgrade(model: ir.Model, opset: int) -> None:
    """From `LOWEST_TRANSLATED`, in place."""
    for node in list(model.graph.all_nodes()):
        since, convert = _CONVERSIONS.get("Reduce" if node.op_type.startswith("Reduce") else node.op_type, (0, None))
        if convert and opset < since:
            convert(node)
    for node in model.graph.all_nodes():
        node.version = None
        if not node.domain:
            _drop_new_attributes(node, opset)
    model.opset_imports[""] = opset


def check_downgraded(path: Any, opset: int) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise _refusal(first_line(error), opset) from error


def _refusal(cause: str, opset: int) -> FxqError:
    return FxqError(
        f"The model does not fit opset {opset}: {cause}. Use a later one; {LOWEST_TRANSLATED} has all it needs."
    )


def _drop_new_attributes(node: ir.Node, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        raise _refusal(f"it has no {node.op_type}", opset)
    old, new = (onnx.defs.get_schema(node.op_type, version).attributes for version in (opset, LOWEST_TRANSLATED))
    for name in node.attributes.keys() - old.keys():
        value = node.attributes.pop(name).value
        default = onnx.helper.get_attribute_value(new[name].default_value) if new[name].default_value.type else None
        # `allowzero` matters only for empty tensors.
        if name != "allowzero" and (value.encode() if isinstance(value, str) else value) != default:
            raise _refusal(f"its {node.op_type} has no {name}", opset)


class _Replacement:
    """Builds the nodes that take the place of `node`."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self.node, self.graph = node, node.graph

    def __call__(self, type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        self.graph.insert_before(self.node, added := ir.node(type, inputs, attrs))
        return added.outputs[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(value, dtype)))

    def finish(self, result: ir.Value) -> None:
        old = self.node.outputs[0]
        result.type, result.shape, result.name = old.type, old.shape, old.name
        result.meta.update(old.meta)
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(self.node, safe=True)


def _reduce(node: ir.Node) -> None:
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if node.op_type != "ReduceSum" and axes is not None and axes.const_value is not None:
        attrs = {
            "axes": axes.const_value.numpy().reshape(-1).tolist(),
            "keepdims": node.attributes.get_int("keepdims", 1),
        }
        (new := _Replacement(node)).finish(new(node.op_type, node.inputs[0], **attrs))


def _split(node: ir.Node) -> None:
    axis, shapes = node.attributes.get_int("axis", 0), [output.shape for output in node.outputs]
    if len({shape and shape[axis] for shape in shapes}) == 1:  # equal parts were once the only kind
        node.attributes.pop("num_outputs", None)


def _shape(node: ir.Node) -> None:
    new, ends = _Replacement(node), (node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31))
    new.finish(new("Slice", new("Shape", node.inputs[0]), *(new.constant([end]) for end in ends)))


def _cast_like(node: ir.Node) -> None:
    if (dtype := node.inputs[1].dtype) is not None:  # type: ignore[union-attr]
        (new := _Replacement(node)).finish(new("Cast", node.inputs[0], to=dtype))


def _hard_swish(node: ir.Node) -> None:
    (new := _Replacement(node)).finish(new("Mul", node.inputs[0], new("HardSigmoid", node.inputs[0], alpha=1 / 6)))


def _layer_norm(node: ir.Node) -> None:
    new, (values, scale, *bias), axis = _Replacement(node), node.inputs, node.attributes.get_int("axis", -1)
    if axis < 0 and not any(output.uses() for output in node.outputs[1:]):
        centred = new("Sub", values, new("ReduceMean", values, axes=list(range(axis, 0))))
        variance = new("ReduceMean", new("Pow", centred, new.constant(2, np.float32)), axes=list(range(axis, 0)))
        epsilon = new.constant(node.attributes.get_float("epsilon", 1e-5), np.float32)
        scaled = new("Mul", new("Div", centred, new("Sqrt", new("Add", variance, epsilon))), scale)
        new.finish(new("Add", scaled, bias[0]) if bias and bias[0] is not None else scaled)


# For each operator, the opset that gave it today's form.
_CONVERSIONS: dict[str, tuple[int, Callable[[ir.Node], None]]] = {
    "Reduce": (18, _reduce),
    "Split": (18, _split),
    "LayerNormalization": (17, _layer_norm),
    "Shape": (15, _shape),
    "CastLike": (15, _cast_like),
    "HardSwish": (14, _hard_swish),
}
