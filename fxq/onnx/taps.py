"""Running a file with its quantized activations as further outputs."""

import tempfile
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import nn

from fxq.calibration.calibrator import activation_quantizer_nodes
from fxq.execution.batches import Batch
from fxq.execution.comparing import Run
from fxq.execution.divergence import first_divergence
from fxq.ir.graph import Graph
from fxq.ir.views import Variable
from fxq.onnx.integer_outputs import dequantizing, output_grids
from fxq.onnx.onnx_model import save_model


class Divergence(NamedTuple):
    """`tensor` is the file's name for the first wrong value, which `variable` is in the graph."""

    variable: Variable
    tensor: str


def tapped_divergence(
    graph: Graph,
    model: ir.Model,
    open: Callable[[Path], Run],
    batches: Sequence[Batch],
    *,
    acting: bool | Set[nn.Module] = True,
    unjudged: Set[Variable] = frozenset(),
) -> Divergence | None:
    """The first of `model`'s quantized activations and outputs that the runtime computes otherwise."""
    values, count = {value.name: value for node in model.graph for value in node.outputs}, len(graph.outputs)
    named = {node.output: f"{node.name}/DequantizeLinear" for node in activation_quantizer_nodes(graph)}
    # The codes are tapped: a second reader of the dequantized value would change the kernels.
    taps: dict[Variable, Any] = {v: values[name].producer().inputs for v, name in named.items() if name in values}  # type: ignore[union-attr]
    names = {variable: name for name, variable in graph.outputs.items()} | {tap: named[tap] for tap in taps}
    for codes, *_ in taps.values():
        model.graph.append(cast := ir.node("Cast", [codes], {"to": ir.DataType.FLOAT}))
        cast.outputs[0].name, cast.outputs[0].dtype = f"{codes.name}/tap", ir.DataType.FLOAT
        model.graph.outputs.append(cast.outputs[0])
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, path := Path(folder, "tapped.onnx"))
        while len(model.graph.outputs) > count:
            model.graph.remove(model.graph.outputs.pop().producer(), safe=True)  # type: ignore[arg-type]
        run = dequantizing(open(path), output_grids(model))
        for batch in dict.fromkeys(batches):
            results = run(batch.inputs)
            actual, steps = dict(zip(graph.outputs.values(), results, strict=False)), {}
            for (variable, (_, *stored)), codes in zip(taps.items(), results[count:], strict=True):
                steps[variable], zero_point = (float(value.const_value.numpy()) for value in stored)
                actual[variable] = (codes - zero_point) * steps[variable]
            if parted := first_divergence(graph, batch, actual, steps, acting, unjudged):
                return Divergence(parted, names[parted])
    return None
