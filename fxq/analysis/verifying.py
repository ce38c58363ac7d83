"""Checking an exported file before it ships."""

import dataclasses
import functools
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from fxq._support.files import PathLike
from fxq._support.threads import exclusively
from fxq.analysis.analyzing import graph_of, leading_feeds
from fxq.analysis.divergence import altered_tensors, first_divergence
from fxq.analysis.report import strict_json
from fxq.analysis.timing import export_float, latencies, megabytes, resized
from fxq.capture.batches import Select
from fxq.errors import FxqError, first_line
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.execution.fidelity import ErrorMeter, compared
from fxq.export.onnx_file import write_onnx
from fxq.export.opsets import IR_VERSIONS
from fxq.ir.graph import Graph
from fxq.model.quantized import QuantizedModel
from fxq.targets.sessions import Session

# Rounding that falls the other way early in a deep network moves the SQNR of a few samples by less than this.
_LARGEST_GAP_DB = 3.0
_EXACT_DB = 80.0  # beyond this, float32's own rounding decides


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true if the file is neither wrong nor slower than float.

    Attributes:
        runtime: where the file ran.
        sqnr: of the runtime's output against the float model's, in dB.
        simulated_sqnr: what the simulation predicts for that.
        agreement: the SQNR of the runtime's output against the simulation's.
        first_divergence: the first tensor at which the file and the simulation part, if they do.
        integer_kernels: how many operators of each type ran on integers.
        float_kernels: the same for convolutions and matrix products that ran in float.
        latency_ms: for one batch, or None where the target's own runtime was not at hand.
    """

    runtime: str
    sqnr: float
    simulated_sqnr: float
    agreement: float
    first_divergence: str | None
    integer_kernels: dict[str, int]
    float_kernels: dict[str, int]
    latency_ms: float | None
    float_latency_ms: float | None
    megabytes: float
    float_megabytes: float

    @property
    def is_wrong(self) -> bool:
        return self.first_divergence is not None

    @property
    def is_slower(self) -> bool:
        return (self.latency_ms or 0) > (self.float_latency_ms or 0)

    @property
    def verdict(self) -> str:
        if self.is_wrong:
            return f"The file is wrong: it parts from the simulation at {self.first_divergence!r}."
        if self.latency_ms is None or self.float_latency_ms is None:
            return "The file computes what was simulated, by ONNX's rules. It has not run on the target's own runtime."
        if self.is_slower:
            return "The file computes what was simulated, but is slower than float."
        speed = self.float_latency_ms / self.latency_ms
        return f"The file computes what was simulated, {speed:.1f} times as fast as float."

    def to_json(self) -> str:
        derived = {"is_wrong": self.is_wrong, "is_slower": self.is_slower, "verdict": self.verdict}
        return strict_json(dataclasses.asdict(self) | derived)

    def __bool__(self) -> bool:
        return not (self.is_wrong or self.is_slower)

    def __repr__(self) -> str:
        def counted(kernels: dict[str, int]) -> str:
            return ", ".join(f"{count} {type}" for type, count in kernels.items()) or "none"

        lines = [
            self.verdict,
            f"Runtime: {self.runtime}",
            f"Against float: {self.sqnr:.1f} dB (simulated {self.simulated_sqnr:.1f}); "
            f"against the simulation: {self.agreement:.1f} dB",
            f"Size: {self.megabytes:.2f} MB, float {self.float_megabytes:.2f} MB",
        ]
        if self.latency_ms is not None:
            lines += [
                f"Latency: {self.latency_ms:.2f} ms, float {self.float_latency_ms:.2f} ms",
                f"On integers: {counted(self.integer_kernels)}; products in float: {counted(self.float_kernels)}",
            ]
        return "\n".join(lines)


@exclusively()
def verify(
    quantized: QuantizedModel,
    path: PathLike,
    batches: Iterable[Any],
    *,
    samples: int = 32,
    inputs: Select | None = None,
) -> Verification:
    """Run a QDQ file that `quantized` exported in the target's runtime, beside the simulation and the float model.

    Args:
        batches: as for `quantize`. Only the leading ones are read.
        samples: how many to compare on.
        inputs: a function from a batch to the model's arguments.

    Returns:
        What was found. A wrong or slow file is a finding, not an error.

    Raises:
        FxqError: if the file cannot be read or run, or belongs to another model.
    """
    graph, target, path = graph_of(quantized), quantized._target, Path(path)
    model = _read(path, graph)
    sizes = _fixed_sizes(model, graph)
    feeds = [resized(graph, feed, sizes) for feed in leading_feeds(graph, batches, samples, inputs)]
    session = target._runtime.open(path)
    sqnr, predicted, agreement = _compare(graph, session, feeds, path)
    opset = min(model.opset_imports.get("", 0), max(IR_VERSIONS))
    altered = altered_tensors(model, functools.partial(write_onnx, graph, target, opset=opset, sizes=sizes))
    parted = altered[0] if altered else first_divergence(graph, model, feeds[0], target._runtime)
    if parted is None and sqnr < min(predicted, _EXACT_DB) - _LARGEST_GAP_DB:
        parted = next(iter(graph.outputs))
    is_real = target._runtime.runs_here
    integer, floating = map(dict, session.kernels()) if is_real else ({}, {})
    with tempfile.TemporaryDirectory() as folder:
        export_float(graph, target, plain := Path(folder, "float.onnx"), sizes)
        times = latencies([session, target._runtime.open(plain)], feeds[0].inputs) if is_real else None
        return Verification(
            runtime=target._runtime.title,
            sqnr=sqnr,
            simulated_sqnr=predicted,
            agreement=agreement,
            first_divergence=parted,
            integer_kernels=integer,
            float_kernels=floating,
            latency_ms=times[0] if times else None,
            float_latency_ms=times[1] if times else None,
            megabytes=megabytes(path),
            float_megabytes=megabytes(plain),
        )


def _compare(graph: Graph, session: Session, feeds: Sequence[Feed], path: Path) -> tuple[float, float, float]:
    """The SQNR of the file against float, of the simulation against float, and of the file against the simulation."""
    reference, simulated = (list(Executor(graph, quantized=acts).run(feeds)) for acts in (False, True))
    try:
        actual = [session(feed.inputs) for feed in feeds]
        if all(torch.as_tensor(one).shape != other.shape for one, other in zip(simulated[0], actual[0], strict=True)):
            raise ValueError("its outputs have other shapes")
        sqnr = functools.partial(_sqnr, graph, feeds=feeds)
        return sqnr(reference, actual), sqnr(reference, simulated), sqnr(simulated, actual)
    except Exception as error:  # a runtime's errors share no base class
        raise FxqError(f"{path} does not run like {graph.name}: {first_line(error)}. Export it again.") from error


def _read(path: Path, graph: Graph) -> ir.Model:
    if not path.is_file():
        raise FxqError(f"There is no file {path}. Write it with `export` first.")
    try:
        model = ir.load(path, format="protobuf")
    except Exception as error:  # protobuf's, or onnx_ir's
        raise FxqError(f"{path} is cut short, or is not ONNX ({first_line(error)}). Export it again.") from error
    if (names := [value.name for value in model.graph.inputs]) != list(graph.inputs):
        raise FxqError(f"{path} takes {names}, but the model {list(graph.inputs)}. Pass the file that it exported.")
    is_float = not any(node.op_type in ("DequantizeLinear", "Cast") for node in model.graph)
    if is_float and any(op.quantizer for op in graph.operations.values()):
        raise FxqError(
            f"{path} is a float graph, which only its own toolchain quantizes. Verify one with format='qdq'."
        )
    return model


def _fixed_sizes(model: ir.Model, graph: Graph) -> dict[str, int]:
    """Of the axes that the graph leaves dynamic and the file does not."""
    return {
        name: size
        for value, described in zip(model.graph.inputs, graph._signature.inputs, strict=True)
        for axis, name in described.axes.items()
        if value.shape is not None and axis < len(value.shape) and isinstance(size := value.shape[axis], int)
    }


def _sqnr(graph: Graph, wanted: Sequence[list[Tensor]], actual: Sequence[list[Tensor]], feeds: Sequence[Feed]) -> float:
    meter = ErrorMeter()
    for first, second, feed in zip(wanted, actual, feeds, strict=True):
        meter.add(compared(graph, first, feed), compared(graph, second, feed))
    return meter.error().sqnr
