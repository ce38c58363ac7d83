"""Where a file and the simulation part.

A value that rounds the other way spreads through all later layers, so outputs alone cannot tell chance from a fault.
Here the simulation is given the runtime's own values as it goes, and each stretch is judged by itself.
"""

import functools
import tempfile
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from fxq.calibration.calibrator import activation_sites
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.export.integer_outputs import Dequantizing
from fxq.export.onnx_model import save_model
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.targets.sessions import Session

# Sums in another order move a few values across a rounding boundary. A wrong kernel or scale moves many.
_MOST_MOVED_SHARE = 0.1
_TIE = 0.501  # of a step
_SAME_DB = 40.0
# ONNX leaves open, or PyTorch does, which of several equal values these pick.
BREAKS_TIES = frozenset({"argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "mode", "sort", "topk"})


@dataclass(frozen=True)
class Divergence:
    """`tensor` is the file's name for the first wrong value, which `variable` is in the graph."""

    variable: Variable
    tensor: str


class Tapped:
    """A file whose quantized activations are outputs too."""

    def __init__(
        self, graph: Graph, model: ir.Model, open: Callable[[Path], Session], acting: bool | Set[nn.Module]
    ) -> None:
        self._graph, self._acting, count = graph, acting, len(model.graph.outputs)
        values = {value.name: value for node in model.graph for value in node.outputs}
        named = {site: f"{site.name}/DequantizeLinear" for site in activation_sites(graph)}
        self._names = {site.output: name for site, name in named.items() if name in values}
        # The codes are tapped: a second reader of the dequantized value would change the kernels.
        self._codes: dict[Variable, Any] = {own: values[name].producer().inputs for own, name in self._names.items()}  # type: ignore[union-attr]
        for stored, *_ in self._codes.values():
            model.graph.append(cast := ir.node("Cast", [stored], {"to": ir.DataType.FLOAT}))
            cast.outputs[0].name, cast.outputs[0].dtype = f"{stored.name}/tap", ir.DataType.FLOAT
            model.graph.outputs.append(cast.outputs[0])
        self._folder = tempfile.TemporaryDirectory()
        save_model(model, path := Path(self._folder.name, "tapped.onnx"))
        while len(model.graph.outputs) > count:
            model.graph.remove(model.graph.outputs.pop().producer(), safe=True)  # type: ignore[arg-type]
        self._session = Dequantizing(open(path), model, list(graph.outputs))

    def __enter__(self) -> "Tapped":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def first_divergence(self, feed: Feed, *, with_outputs: bool = True) -> Divergence | None:
        graph, outputs, parted = self._graph, self._graph.outputs, list[Variable]()
        results = [own.to(graph.device) for own in self._session(feed.inputs)]
        actual = dict(zip(outputs.values(), results, strict=False)) if with_outputs else {}
        steps = {}
        for (variable, (_, *grid)), codes in zip(self._codes.items(), results[len(outputs) :], strict=True):
            steps[variable], zero_point = (float(value.const_value.numpy()) for value in grid)
            actual[variable] = (codes - zero_point) * steps[variable]

        def checked(op: Operation, *args: Any, **kwargs: Any) -> Any:
            acts = not op.quantizer or self._acting is True
            result, replaced = op._operator(*args, **kwargs) if acts else args[0], []
            for variable, simulated in op._results(result).items():
                if variable in steps and simulated.shape == actual[variable].shape:
                    # One grid may lie halfway between the points of the next, as after a hard sigmoid.
                    is_as_near = (actual[variable] - args[0]).abs() <= _TIE * steps[variable]
                    simulated = actual[variable].where(is_as_near, simulated)
                if variable in actual and variable.is_tensor:
                    if _differs(variable, simulated, actual[variable], feed.at(variable), steps):
                        parted.append(variable)
                    elif simulated.shape == actual[variable].shape:
                        simulated = actual[variable].to(simulated.dtype)
                replaced.append(simulated)
            return replaced if isinstance(result, tuple | list) else replaced[0]

        stand_ins = {op: functools.partial(checked, op) for own in actual if (op := own.producer) and not op.subgraphs}
        Executor(graph, quantized=self._acting, stand_ins=stand_ins).observe([feed], {})
        names = {variable: name for name, variable in outputs.items()} | self._names
        return Divergence(parted[0], names[parted[0]]) if parted else None


def _differs(
    variable: Variable, simulated: Tensor, actual: Tensor, feed: Feed, steps: Mapping[Variable, float]
) -> bool:
    if simulated.shape != actual.shape:
        return None not in variable.shape  # or else a value near a threshold may have decided
    if not simulated.numel():
        return False
    if not simulated.is_floating_point():
        return variable.producer.type not in BREAKS_TIES and bool((simulated != actual).any())  # type: ignore[union-attr]
    simulated, actual = (feed.to(own.device).without_padding(own).double() for own in (simulated, actual))
    if (step := steps.get(variable)) is not None:
        # A float format's steps grow with the value, and at 16 bits float32 itself moves values by a step.
        tolerance = (simulated.abs() * 1e-3).clamp(min=max(step / 2, float(simulated.abs().amax()) / 2000))
        moved = (simulated - actual).abs() > tolerance
        return int(moved.sum()) > max(_MOST_MOVED_SHARE * moved.numel(), 1)
    is_finite = simulated.isfinite()
    errors = (simulated - actual).where(is_finite, 0)
    # The floor is for a result that is itself only the rounding error of a difference.
    allowed = (
        simulated.where(is_finite, 0).square().mean() * 10 ** (-_SAME_DB / 10) + torch.finfo(torch.float32).eps ** 2
    )
    return not bool(errors.square().mean() <= allowed) or bool((simulated.isinf() & actual.isnan()).any())
