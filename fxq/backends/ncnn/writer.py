"""The files that ncnn runs, from a float graph and its scales."""

import importlib.util
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from fxq.backends.ncnn.network import Network, Weight, declines
from fxq.errors import FxqError, NotRunWarning, some, warn
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.formats import Format
from fxq.onnx.backend import DEFAULT_OPSET
from fxq.onnx.dialect import Dialect
from fxq.onnx.onnx_file import with_interface, write_onnx
from fxq.onnx.onnx_model import save_model
from fxq.onnx.side_files import FloatLowering, check_describable

_MOST_BYTES = 2_000_000_000  # in one protobuf. pnnx reads no tensors from beside it


def can_convert() -> bool:
    return importlib.util.find_spec("pnnx") is not None


def write_ncnn(
    graph: Graph,
    backend: Dialect,
    path: Path,
    opset: int = DEFAULT_OPSET,
    sizes: Mapping[str, int] = {},
    float_type: torch.dtype | None = None,
) -> None:
    check_describable(graph)
    layers = [layer for layer in all_layers(graph) if layer.weight_quantizer]
    for layer in layers:
        formats = [
            getattr(quantizer, "format", Format()) for quantizer in (layer.weight_quantizer, layer.input.quantizer)
        ]
        is_int8 = all(format.symmetric and format.bits == 8 and not format.block for format in formats)
        if not (is_int8 and layer.kind in ("conv", "linear")):
            raise FxqError(f"ncnn's table cannot describe {layer.name}. Quantize with target='ncnn'.")

    def side_files(model: ir.Model, lowering: FloatLowering) -> dict[str, bytes]:
        network = _converted(model)
        done = network.quantize([_weight(node, lowering.layers.get(node)) for node in model.graph if _has_weight(node)])
        _account_for(layers, len(done))
        rows = [[f"{name}_param_0", *(f"{x:.9g}" for x in weight.factors)] for name, weight in done.items()]
        rows += [[name, f"{weight.input_factors[0]:.9g}"] for name, weight in done.items()]
        table = "".join(" ".join(row) + "\n" for row in rows)
        return {".param": network.text.encode(), ".bin": network.tensors, ".table": table.encode()}

    graph = with_interface(graph, backend, {**_one_sample(graph), **sizes}, float_type)
    write_onnx(graph, backend, path, opset, side_files if can_convert() else lambda *_: {})
    if not can_convert():
        warn(f"{path.name} is only a float graph. For ncnn's int8 files, install the 'ncnn' extra.", NotRunWarning)


def _one_sample(graph: Graph) -> dict[str, int]:
    """The size of each dynamic axis that ncnn's files are converted for."""
    inputs = graph._signature.inputs
    sizes = {name: spec.shape[axis] for spec in inputs for axis, name in spec.axes.items()}
    return sizes | {spec.axes[0]: 1 for spec in inputs if 0 in spec.axes and spec.shape[0] == inputs[0].shape[0]}


def _has_weight(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "Gemm") and node.inputs[1] is not None and node.inputs[1].const_value is not None


def _weight(node: ir.Node, layer: Layer | None) -> Weight:
    values = node.inputs[1].const_value.numpy()  # type: ignore[union-attr]
    if layer is None or declines(layer):  # as in a model that was planned for another target
        return Weight(values)
    scales = layer.weight_quantizer.scale.flatten().expand(layer.channels)  # type: ignore[union-attr]
    scales = scales[:: layer.channels // layer.groups] if layer.groups > 1 else scales
    return Weight(values, [1 / scale for scale in scales.tolist()], [1 / float(layer.input.quantizer.scale)])  # type: ignore[union-attr,arg-type]


def _converted(model: ir.Model) -> Network:
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, source := Path(folder, "model.onnx"), _MOST_BYTES)
        _repeat_lone_axes(copy := ir.load(source))
        _drop_infinite_bounds(copy)
        save_model(copy, source := Path(folder, "for_pnnx.onnx"), _MOST_BYTES)
        return Network.converted(source)


def _repeat_lone_axes(model: ir.Model) -> None:
    """pnnx drops the axis of a reduction that has only one, but takes one that is named twice."""
    for index, node in enumerate(model.graph):
        axes = node.inputs[1] if node.op_type.startswith("Reduce") and len(node.inputs) > 1 else None
        if axes and axes.const_value is not None and axes.const_value.size == 1:
            twice = ir.tensor(axes.const_value.numpy().repeat(2), name=f"repeated_axis_{index}")
            model.graph.register_initializer(value := ir.val(twice.name, twice.dtype, [2], const_value=twice))
            node.replace_input_with(1, value)


def _drop_infinite_bounds(model: ir.Model) -> None:
    """ncnn cannot read the "inf" that pnnx would write."""
    for node in (node for node in model.graph if node.op_type == "Clip"):
        for port, bound in enumerate(node.inputs[1:], 1):
            if bound and bound.const_value is not None and np.isinf(bound.const_value.numpy()):
                node.replace_input_with(port, None)


def _account_for(layers: list[Layer], converted: int) -> None:
    """A layer that ncnn would run in float is never left unmentioned."""
    declined = [layer.name for layer in layers if declines(layer)]
    if converted < len(layers) - len(declined):
        raise FxqError(
            f"pnnx turns only {converted} of {len(layers) - len(declined)} quantized layers into ncnn's int8 ones. "
            "Nothing was written. Keep the others float with overrides; they may be fused with their neighbours."
        )
    if converted < len(layers):
        warn(f"ncnn will run {some(declined)} in float, on rounded weights, since it has no int8 layer for them.")
