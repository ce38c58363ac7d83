"""The files that ncnn runs, from a float graph and its scales."""

import hashlib
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fxq.backends.ncnn import declines
from fxq.backends.ncnn.network import Network, Weight
from fxq.backends.ncnn.session import NcnnSession
from fxq.errors import FxqError, first_line, some, warn
from fxq.execution.executor import Executor
from fxq.execution.meter import sqnr_between
from fxq.execution.sample import resized
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.onnx.onnx_model import save_model
from fxq.onnx.probes import first_probes

# Values that round the other way spread through a deep network, until the two agree no better than either with float.
_MARGIN_DB, _ENOUGH_DB = 6.0, 30.0
_MOST_BYTES = 2_000_000_000  # in one protobuf. pnnx reads no tensors from beside it


def can_convert() -> bool:
    return importlib.util.find_spec("pnnx") is not None


def one_sample(graph: Graph) -> dict[str, int]:
    """The size of each dynamic axis that ncnn's files are converted for."""
    inputs = graph._signature.inputs
    sizes = {name: own.shape[axis] for own in inputs for axis, name in own.axes.items()}
    return sizes | {own.axes[0]: 1 for own in inputs if 0 in own.axes and own.shape[0] == inputs[0].shape[0]}


def write_ncnn(graph: Graph, model: ir.Model, table: str, path: Path) -> None:
    """Beside `path`. `table` goes by the graph's names, and the one that is written by those of the converted model."""
    rows = {name: list(map(float, values)) for name, *values in map(str.split, table.splitlines())}
    weights = [
        Weight(str(node.name), stored.numpy(), rows.get(f"{node.name}_param_0", ()), rows.get(str(node.name), ()))
        for node in model.graph
        if node.op_type in ("Conv", "Gemm")
        and (weight := node.inputs[1])
        and (stored := weight.const_value) is not None
    ]
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, source := Path(folder, "model.onnx"), _MOST_BYTES)
        _repeat_lone_axes(copy := ir.load(source))
        _drop_infinite_bounds(copy)
        save_model(copy, source := Path(folder, "for_pnnx.onnx"), _MOST_BYTES)
        network = Network.converted(source)
    done = network.quantize(weights)
    _account_for(graph, len(done))
    lines = [[f"{name}_param_0", *(f"{own:.9g}" for own in weight.factors)] for name, weight in done.items()]
    lines += [[name, f"{weight.input_factors[0]:.9g}"] for name, weight in done.items()]
    texts = {".param": network.text, ".table": "".join(" ".join(line) + "\n" for line in lines)}
    for suffix, content in {".bin": network.tensors, **{key: own.encode() for key, own in texts.items()}}.items():
        path.with_suffix(suffix).write_bytes(content)
        model.graph.metadata_props[f"sha256{suffix}"] = hashlib.sha256(content).hexdigest()


def altered_file(model: ir.Model, path: Path) -> str | None:
    """The name of one that is not as it was written with `model`."""
    for file in (path.with_suffix(".param"), path.with_suffix(".bin")):
        if not file.is_file():
            raise FxqError(f"There is no {file}, which is what ncnn runs. Export again, with the 'ncnn' extra.")
        if hashlib.sha256(file.read_bytes()).hexdigest() != model.graph.metadata_props.get(f"sha256{file.suffix}"):
            return file.name
    return None


def check_ncnn(graph: Graph, path: Path) -> str | None:
    """Raise `FxqError` if ncnn computes something else than the simulation. Returns why it could not be run, if so."""
    if importlib.util.find_spec("ncnn") is None:
        return "install the 'ncnn' extra for that"
    feed = resized(graph, next(first_probes(graph)).inputs, {})
    reference, simulated = (Executor(graph, quantized=acts)(feed) for acts in (False, True))
    way_out = "Nothing was written. Use other operators or, to keep the files anyway, pass check=False."
    try:
        pairs = zip(NcnnSession(path)(feed.inputs), simulated, strict=True)
        actual = [own.reshape(wanted.shape).to(wanted) for own, wanted in pairs]
    except (ValueError, RuntimeError) as error:
        raise FxqError(f"ncnn would not run this model as pnnx converts it: {first_line(error)}. {way_out}") from error
    agreement, expected = (sqnr_between(graph, simulated, own, feed) for own in (actual, reference))
    if not agreement >= min(expected - _MARGIN_DB, _ENOUGH_DB):
        raise FxqError(f"ncnn would compute something else ({agreement:.1f} dB from the simulation). {way_out}")
    return None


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


def _account_for(graph: Graph, converted: int) -> None:
    """A layer that ncnn would run in float is never left unmentioned."""
    layers = [layer for layer in all_layers(graph) if layer.weight_quantizer]
    declined = [layer.name for layer in layers if declines(layer)]
    if converted < len(layers) - len(declined):
        raise FxqError(
            f"pnnx turns only {converted} of {len(layers) - len(declined)} quantized layers into ncnn's int8 ones. "
            "Nothing was written. Keep the others float with overrides; they may be fused with their neighbours."
        )
    if converted < len(layers):
        warn(f"ncnn will run {some(declined)} in float, on rounded weights, since it has no int8 layer for them.")
