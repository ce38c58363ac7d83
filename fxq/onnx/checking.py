"""Checking a file before it is kept: by ONNX's rules, and against the simulation.

Most files pass on their outputs. One in doubt is compared at each quantizer and then, if need be, at each operator.
"""

import importlib.util
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch import nn

from fxq.errors import FxqError, first_line
from fxq.execution.executor import Executor, release_weights, watching_randomness
from fxq.execution.feeds import Feed
from fxq.execution.meter import ErrorMeter, comparable, decibels
from fxq.execution.selections import matched
from fxq.ir.graph import Graph
from fxq.ir.queries import locate
from fxq.ir.views import Operation
from fxq.numerics.quantizers import BiasQuantizer, WeightQuantizer
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.divergence import Tapped, after_jumps
from fxq.onnx.integer_outputs import Dequantizing
from fxq.onnx.onnx_model import build_model
from fxq.onnx.probes import first_probes, second_probes
from fxq.onnx.sessions import Session

_EXACT_DB = 60.0
# A second look at a large file takes seconds. It is spared if the file is about as near the simulation as float is.
_LARGE_BYTES, _MARGIN_DB = 4 << 20, 3.0
_WAY_OUT = "Nothing was written. Spell that step with other operators or, to keep the file anyway, pass check=False."


class FileCheck:
    def __init__(self, graph: Graph, backend: OnnxBackend, file_format: str, opset: int) -> None:
        self._graph, self._backend, self._format, self._opset = graph, backend, file_format, opset

    def run(self, model: ir.Model, path: Path) -> str | None:
        """Raise `FxqError` for a wrong file. Returns why it could not be run, if so."""
        has_runtime = importlib.util.find_spec("onnxruntime") is not None
        try:
            onnx.checker.check_model(path, full_check=not has_runtime)  # loading it checks the types too
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise FxqError(f"The file would not be valid ONNX: {first_line(error)}. {_WAY_OUT}") from error
        if not has_runtime:
            return "install the 'onnxruntime' extra for that"
        try:
            session = Dequantizing(self._open(path), model, list(self._graph.outputs))
        except Exception as error:  # a runtime's errors share no base class
            if self._backend.may_lack(error, {node.domain for node in model.graph.all_nodes()}):
                return f"ONNX Runtime cannot stand in for its target ({first_line(error)})"
            raise FxqError(
                f"ONNX Runtime would not load the file: {self._explained(error, model)}. {_WAY_OUT}"
            ) from error
        simulation = Executor(self._graph, quantized=self._acting(self._graph))
        try:
            with watching_randomness(self._graph.device) as was_random:
                if (first := first_that_runs(simulation, first_probes(self._graph))) is None:
                    return "it needs real data; use fxq.verify"
                second = first_that_runs(simulation, second_probes(self._graph, first[0]))
                for feed, simulated in filter(None, (first, second)):
                    actual = self._outputs(session, feed, model)
                    if not was_random() and self._is_in_doubt(feed, simulated, actual, path):
                        self._look_closer(model, feed)
                return "its result is random" if was_random() else None
        finally:
            release_weights(simulation.steps)

    def _open(self, path: Path) -> Session:
        return self._backend.checking_session(path)

    def _acting(self, graph: Graph) -> bool | Set[nn.Module]:
        """A float graph with a side file holds rounded weights, and nothing else of quantization."""
        return self._format == "qdq" or {
            own for own in graph.modules() if isinstance(own, WeightQuantizer | BiasQuantizer)
        }

    def _outputs(self, session: Session, feed: Feed, model: ir.Model) -> list[Any]:
        try:
            return session(feed.inputs)
        except Exception as error:
            raise FxqError(
                f"The file would fail {self._sizes(feed)}: {self._explained(error, model)}. {_WAY_OUT}"
            ) from error

    def _is_in_doubt(self, feed: Feed, simulated: list[Any], actual: list[Any], path: Path) -> bool:
        agreements = self._sqnrs(feed, simulated, actual)
        if min(agreements) >= _EXACT_DB:
            return False
        if sum(file.stat().st_size for file in path.parent.iterdir()) < _LARGE_BYTES:
            return True
        expected = self._sqnrs(feed, Executor(self._graph)(feed), simulated)
        return any(found < min(db - _MARGIN_DB, _EXACT_DB) for found, db in zip(agreements, expected, strict=True))

    def _sqnrs(self, feed: Feed, wanted: list[Any], actual: list[Any]) -> list[float]:
        """One for each output, and one for the choice of rows."""
        variables = list(self._graph.outputs.values())
        ones, others = (
            {variable: values for variable, values in zip(variables, side, strict=True) if variable.is_tensor}
            for side in (wanted, actual)
        )
        rows = matched(*([comparable(*output, feed) for output in side.items()] for side in (ones, others)))
        found = []
        for variable, *pair in zip(ones, rows.wanted, rows.actual, strict=True):
            (meter := ErrorMeter()).add(*([values] for values in pair))
            has_its_shape = ones[variable].shape == others[variable].shape or None in variable.shape
            found.append(meter.error().sqnr if has_its_shape else 0.0)
        return [*found, decibels((rows.lost / max(1, rows.rows)) ** 2)]

    def _look_closer(self, model: ir.Model, feed: Feed) -> None:
        with Tapped(self._graph, model, self._open, self._acting(self._graph)) as tapped:
            if (coarse := tapped.first_divergence(feed)) is None:
                return
        if culprit := self._first_wrong_operator(feed, coarse.variable.producer):
            raise FxqError(f"The file would compute {locate(culprit)} wrongly, {self._sizes(feed)}. {_WAY_OUT}")
        # Each operator is right by itself. So the runtime fuses some wrongly, or a tie fell the other way.
        site = coarse.variable.producer
        if site and site.quantizer and coarse.variable not in after_jumps(self._graph):
            raise FxqError(
                f"The runtime would fuse {locate(next(iter(site.parents), site))} into a kernel that computes "
                f"something else, {self._sizes(feed)}. {_WAY_OUT}"
            )

    def _first_wrong_operator(self, feed: Feed, last: Operation | None) -> Operation | None:
        """From another export, in which every value on the way to `last` is an output."""
        fork = self._graph._fork()
        fork._has_integer_outputs = False
        for op in (*last.upstream(), last) if last else ():
            for own in fork.operations[op.name].outputs if not op.quantizer else ():
                if own.is_tensor and not (own.is_constant or own.is_output or own.dtype.is_complex):
                    fork.mark_output(own, f"{own.name}/value")
        fork._adopt(self._backend._plan_for(self._graph))
        with Tapped(
            fork, build_model(fork, self._backend, self._format, self._opset)[0], self._open, self._acting(fork)
        ) as tapped:
            found = tapped.first_divergence(Feed.of(fork, feed.inputs))
        wrong = found.variable.producer if found else None
        return wrong.parents[0] if wrong and wrong.quantizer and wrong.parents else wrong

    def _explained(self, error: Exception, model: ir.Model) -> str:
        """With the user's line, if the runtime names a node that it can be told from."""
        message = first_line(error)
        types = {
            str(node.name).removeprefix("node_").rstrip("_0123456789")
            for node in model.graph
            if node.name and node.name in str(error)
        }
        suspects = [op for op in self._graph.operations.values() if op.type in types]
        return f"{message}; see {locate(suspects[0])}" if suspects else message

    def _sizes(self, feed: Feed) -> str:
        return "for " + ", ".join(
            f"{name}{list(own.shape)}" for name, own in zip(self._graph.inputs, feed.inputs, strict=True)
        )


def first_that_runs(simulation: Executor, feeds: Iterable[Feed]) -> tuple[Feed, list[Any]] | None:
    """With its outputs."""
    for feed in feeds:
        with suppress(FxqError):
            return feed, simulation(feed)
    return None
