"""Where a file and the model that it came from part."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fxq.calibration.calibrator import activation_sites
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.export.onnx_file import save_model
from fxq.ir.graph import Graph
from fxq.ir.views import Operation
from fxq.targets.runtime import Runtime

# Sums in another order move a few values across a rounding boundary. A wrong kernel or scale moves many.
_MOST_MOVED_SHARE = 0.1


def altered_tensors(model: ir.Model, export: Callable[[Path], None]) -> list[str]:
    """The stored tensors that differ from those of a fresh export, in the order in which the graph reads them."""
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "fresh.onnx"))
        fresh = ir.load(path).graph.initializers
        read = dict.fromkeys(value for node in model.graph.all_nodes() for value in node.inputs if value is not None)
        return [
            str(value.name)
            for value in read
            if value.is_initializer() and value.name in fresh and not _is_same(value, fresh[str(value.name)])
        ]


def _is_same(one: ir.Value, other: ir.Value) -> bool:
    first, second = (value.const_value.numpy() for value in (one, other))  # type: ignore[union-attr]
    if first.dtype == second.dtype == np.float32 and first.shape == second.shape:
        return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)  # folding may round otherwise elsewhere
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def first_divergence(graph: Graph, model: ir.Model, feed: Feed, runtime: Runtime) -> str | None:
    """The first quantized activation that the runtime computes otherwise, given the runtime's own earlier ones.

    This adds outputs to `model`.
    """
    values = {value.name: value for node in model.graph for value in node.outputs}
    taps = {
        site: values[name] for site in activation_sites(graph) if (name := f"{site.name}/DequantizeLinear") in values
    }
    # The codes are tapped: a second reader of the dequantized value would change the kernels.
    codes = {site: value.producer().inputs for site, value in taps.items()}  # type: ignore[union-attr]
    for stored, *_ in codes.values():
        model.graph.append(cast := ir.node("Cast", [stored], {"to": ir.DataType.FLOAT}))
        cast.outputs[0].name, cast.outputs[0].dtype = f"{stored.name}/tap", ir.DataType.FLOAT  # type: ignore[union-attr]
        model.graph.outputs.append(cast.outputs[0])
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, path := Path(folder, "tapped.onnx"))
        outputs = runtime.open(path)(feed.inputs)
    parted: list[str] = []

    def check(site: Operation, tapped: Tensor, values: Tensor) -> Tensor:
        scale, zero_point = (float(value.const_value.numpy()) for value in codes[site][1:])  # type: ignore[union-attr]
        simulated, actual = site._operator(values), ((tapped - zero_point) * scale).to(graph.device)
        if simulated.shape != actual.shape or not simulated.numel():
            return simulated
        # A float format's steps grow with the value, and at 16 bits float32 itself moves values by a step.
        tolerance = (simulated.abs() * 1e-3).clamp(min=max(scale / 2, float(simulated.abs().amax()) / 2000))
        if ((simulated - actual).abs() > tolerance).float().mean() > _MOST_MOVED_SHARE:
            parted.append(str(taps[site].name))
        return actual

    tapped = outputs[len(outputs) - len(taps) :]
    checks = {site: functools.partial(check, site, own) for site, own in zip(taps, tapped, strict=True)}
    Executor(graph, quantized=True, stand_ins=checks).observe([feed], {})
    return next(iter(parted), None)
