"""Checking an exported file before it ships."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from fxq._support.files import PathLike
from fxq._support.threads import exclusively
from fxq.analysis.report import strict_json
from fxq.analysis.summary import describe_float_regions
from fxq.analysis.timing import export_float, latencies, megabytes, runnable_format
from fxq.api.analyzing import graph_of, of_capture, surveyed
from fxq.api.quantized import QuantizedModel
from fxq.capture.batches import Select
from fxq.errors import FxqError, first_line, some
from fxq.execution.feeds import Feed, samples_in
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.sample import feeds_from, pieces, resized
from fxq.generative.checking import step_through
from fxq.generative.stepping import DECODER, generates
from fxq.ir.float32 import with_float_interface
from fxq.ir.graph import Graph
from fxq.onnx import float16, ncnn_files
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.comparing import Comparison, Results
from fxq.onnx.dialect import Dialect
from fxq.onnx.divergence import Tapped, after_jumps
from fxq.onnx.integer_outputs import Dequantizing
from fxq.onnx.onnx_file import in_standard_operators, write_onnx
from fxq.onnx.opsets import IR_VERSIONS
from fxq.onnx.sessions import Session

_MOST_SIZES, _SAMPLES_FOR_A_SIZE = 32, 4
_MOST_STEPPED = 8  # samples
_FLOATS: dict[Any, torch.dtype] = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.DOUBLE: torch.float64,
}


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true unless the file is wrong, is slower than float, or falls back to the CPU.

    Attributes:
        runtime: where the file ran.
        sqnr: of the runtime's output against the float model's, in dB.
        simulated_sqnr: what the simulation predicts for that.
        agreement: the SQNR of the runtime's output against the simulation's.
        first_divergence: the first tensor at which the file and the simulation part, if they do.
        integer_kernels: how many operators of each type ran on integers.
        float_kernels: the same for convolutions and matrix products that ran in float.
        latency_ms: for one batch, or None where the target's own runtime was not at hand, or is a simulator.
        output_errors: the file's against float, for each output and each group of its channels.
        float_regions: what the plan leaves in float, and which of that costs a round trip from integers.
        tokens_per_second: for a folder that generates, after the prompt.
        fallbacks: the nodes that an NPU would leave to the CPU.
        right_in: for a file that only the runtime's default settings make wrong, the settings that cure it.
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
    output_errors: Sequence[OutputError] = ()
    float_regions: Sequence[str] = ()
    tokens_per_second: float | None = None
    fallbacks: Sequence[str] = ()
    right_in: str | None = None

    @property
    def is_wrong(self) -> bool:
        return self.first_divergence is not None

    @property
    def is_slower(self) -> bool:
        return (self.latency_ms or 0) > (self.float_latency_ms or 0)

    @property
    def verdict(self) -> str:
        worst = worst_of(self.output_errors) if self.output_errors else None
        is_far = worst and worst.is_far and not self.is_wrong
        return self._verdict_on_file() + (f" But it is far from the float model ({worst})." if is_far else "")

    def _verdict_on_file(self) -> str:
        if self.right_in:
            return (
                f"By default {self.runtime} computes {self.first_divergence!r} wrongly on this CPU. The file is right "
                f"in {self.right_in}."
            )
        if self.is_wrong:
            return f"The file is wrong: it parts from the simulation at {self.first_divergence!r}."
        if self.tokens_per_second:
            rate = f"{self.tokens_per_second:.0f} tokens a second"
            return f"The folder computes what was simulated, at {rate} ({self.output_errors[0]})."
        if self.fallbacks:
            return f"The file computes what was simulated, but would leave the NPU for {some(self.fallbacks)}."
        if self.latency_ms is None and self.integer_kernels:
            return "The file computes what was simulated, all of it on the NPU. A simulator tells nothing of speed."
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
        return not (self.is_wrong or self.is_slower or self.fallbacks)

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
        elif self.integer_kernels:
            lines.append(f"On the NPU: {counted(self.integer_kernels)}")
        return "\n".join([*lines, *self.float_regions])


@exclusively()
def verify(
    quantized: QuantizedModel,
    path: PathLike,
    batches: Iterable[Any],
    *,
    samples: int = 32,
    inputs: Select | None = None,
) -> Verification:
    """Run a file or a folder that `quantized` exported, beside the simulation and the float model.

    Args:
        batches: as for `quantize`. Of an iterator or a loader, the first 1,024 samples are read.
        samples: how many to compare on. The loudest and the quietest join them, and a few for each other size of
            input, up to 32 sizes.
        inputs: a function from a batch to the model's arguments.

    Returns:
        What was found. A wrong or slow file is a finding, not an error.

    Raises:
        FxqError: if the file cannot be read or run, or belongs to another model.
    """
    graph, backend, path = graph_of(quantized), quantized._backend, Path(path)
    if path.is_dir() and generates(path):
        first = itertools.islice(feeds_from(graph, batches, inputs), _MOST_STEPPED)
        return _of_folder(graph, path, surveyed(graph, first, min(samples, _MOST_STEPPED), None))
    is_ncnn = runnable_format(backend) == "ncnn"
    model = _read(path := path / DECODER if path.is_dir() else path, graph, may_be_float=is_ncnn)
    altered = ncnn_files.altered_file(model, path) if is_ncnn else None
    sizes, feeds = _fixed_sizes(model, graph), _feeds_of_all_sizes(graph, batches, samples, inputs)
    if float_type := _other_float_type(model, graph):
        graph = with_float_interface(graph, float_type)
    if is_ncnn:  # its files take one sample, and none should go unused
        feeds = [one for feed in feeds for one in pieces(graph, feed, 1)]
    feeds = [_fitted(graph, feed, sizes) for feed in feeds]
    runtime = backend.at_hand()
    session, precise = runtime.open(path), runtime.in_full_precision()
    comparison, names = Comparison(graph, feeds), list(graph.outputs)
    actual = exact = _outputs(graph, Dequantizing(session, model, names), comparison, path)
    if precise is not runtime:
        exact = _outputs(graph, Dequantizing(precise.open(path), model, names), comparison, path)
    parted = altered or _first_altered(model, _exporter(model, graph, backend, sizes, float_type))
    is_narrowed = float16.is_narrowed(model)
    # An NPU's arithmetic and float16 move many codes by a step, and ncnn shows none. Their outputs alone are judged.
    if parted is None and not (is_ncnn or is_narrowed or backend._prefers_integers):
        parted = _first_wrong_codes(graph, model, precise, [feeds[0], comparison.worst_feed(exact)])
    parted = parted or comparison.wrong_output(exact, float16.EXACT_DB if is_narrowed else precise.exact_db)
    spoilt = None if parted or precise is runtime else comparison.wrong_output(actual, runtime.exact_db)
    integer, floating = map(dict, session.kernels())
    with tempfile.TemporaryDirectory() as folder:
        export_float(graph, backend, plain := Path(folder, "float.onnx"), sizes)
        times = latencies([session, runtime.open(plain)], feeds[0].inputs) if runtime.runs_here else None
        return Verification(
            runtime=runtime.title,
            sqnr=comparison.sqnr(comparison.reference, actual),
            simulated_sqnr=comparison.predicted,
            agreement=comparison.sqnr(comparison.simulated, actual),
            first_divergence=parted or spoilt,
            integer_kernels=integer,
            float_kernels=floating,
            latency_ms=times[0] if times else None,
            float_latency_ms=times[1] if times else None,
            megabytes=megabytes(path.with_suffix(".bin") if is_ncnn else path),
            float_megabytes=megabytes(plain),
            output_errors=[*comparison.errors(comparison.reference, actual), *of_capture(quantized)],
            float_regions=describe_float_regions(graph, backend._plan_for(graph)),
            fallbacks=session.fallbacks(),
            right_in=precise.title if spoilt else None,
        )


def _of_folder(graph: Graph, folder: Path, feeds: Sequence[Feed]) -> Verification:
    found = step_through(folder, graph, feeds)
    return Verification(
        runtime="ONNX Runtime, a token at a time",
        sqnr=found.error.sqnr,
        simulated_sqnr=found.simulated_sqnr,
        agreement=found.agreement,
        first_divergence="logits" if found.is_wrong else None,
        integer_kernels={},
        float_kernels={},
        latency_ms=None,
        float_latency_ms=None,
        megabytes=megabytes(folder),
        float_megabytes=sum(own.value.nbytes for own in graph.variables.values() if own.is_parameter) / 1e6,
        output_errors=[found.error],
        tokens_per_second=found.tokens_per_second,
    )


def _feeds_of_all_sizes(graph: Graph, batches: Iterable[Any], samples: int, inputs: Select | None) -> list[Feed]:
    """A survey of the batches, and a few samples of each size that it misses."""
    by_size: dict[object, Feed] = {}

    def few_of(feed: Feed) -> tuple[object, Feed]:
        few = next(pieces(graph, feed, _SAMPLES_FOR_A_SIZE))
        return tuple(tensor.shape for tensor in few.inputs), few

    def read() -> Iterator[Feed]:
        for feed in feeds_from(graph, batches, inputs):
            size, few = few_of(feed)
            if size not in by_size and len(by_size) < _MOST_SIZES:
                by_size[size] = Feed.of(graph, [tensor.clone() for tensor in few.inputs])  # loaders reuse buffers
            yield feed

    survey = surveyed(graph, list(read()) if isinstance(batches, Sequence) else read(), samples, None)
    met = dict(map(few_of, survey))
    return [*survey, *(feed for size, feed in by_size.items() if size not in met)]


def _fitted(graph: Graph, feed: Feed, sizes: Mapping[str, int]) -> Feed:
    """To the file's fixed sizes. It counts for as much as before."""
    fitted = resized(graph, feed.inputs, sizes)
    return dataclasses.replace(fitted, weight=feed.weight * samples_in(feed) / samples_in(fitted))


def _outputs(graph: Graph, session: Session, comparison: Comparison, path: Path) -> Results:
    try:
        actual = [session(feed.inputs) for feed in comparison.feeds]
        pairs = zip(graph.outputs.values(), comparison.simulated[0], actual[0], strict=True)
        if all(
            None not in variable.shape and torch.as_tensor(one).shape != other.shape for variable, one, other in pairs
        ):
            raise ValueError("its outputs have other shapes")
    except Exception as error:  # a runtime's errors share no base class
        raise FxqError(f"{path} does not run like {graph.name}: {first_line(error)}. Export it again.") from error
    return actual


def _first_wrong_codes(graph: Graph, model: ir.Model, runtime: Dialect, feeds: Sequence[Feed]) -> str | None:
    """The name of the first quantized tensor that the runtime computes otherwise."""
    plain_outputs = {output for output in graph.outputs.values() if not (output.producer and output.producer.quantizer)}
    unjudged = plain_outputs | after_jumps(graph)
    with Tapped(graph, model, runtime.open, True) as tapped:
        found = (tapped.first_divergence(feed, unjudged=unjudged) for feed in dict.fromkeys(feeds))
        return next((divergence.tensor for divergence in found if divergence), None)


def _exporter(
    model: ir.Model, graph: Graph, backend: OnnxBackend, sizes: Mapping[str, int], float_type: torch.dtype | None
) -> Callable[[Path], None]:
    """With the options that `model` shows it was written with. `graph` has its `float_type` already."""
    opset = min(model.opset_imports.get("", 0), max(IR_VERSIONS))
    if not any(node.domain for node in model.graph.all_nodes()):
        backend = in_standard_operators(graph, backend)
    export = functools.partial(
        write_onnx, graph, backend, file_format=runnable_format(backend), opset=opset, sizes=sizes
    )
    if backend.is_strongly_typed and not (float16.is_narrowed(model) or float_type or graph._has_integer_outputs):
        return functools.partial(export, float_type=torch.float32)
    return export


def _first_altered(model: ir.Model, export: Callable[[Path], None]) -> str | None:
    """Of the stored tensors that differ from those of a fresh export, the one that the graph reads first."""
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "fresh.onnx"))
        fresh = ir.load(path).graph.initializers
        stored = (
            value for node in model.graph.all_nodes() for value in node.inputs if value and value.is_initializer()
        )
        return next((own.name for own in stored if own.name in fresh and not _is_same(own, fresh[str(own.name)])), None)


def _is_same(one: ir.Value, other: ir.Value) -> bool:
    first, second = (value.const_value.numpy() for value in (one, other))  # type: ignore[union-attr]
    if first.dtype == second.dtype == np.float32 and first.shape == second.shape:
        return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)  # folding may round otherwise elsewhere
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _other_float_type(model: ir.Model, graph: Graph) -> torch.dtype | None:
    """That of the file's inputs and outputs, if they are not the model's."""
    pairs = zip(
        (*model.graph.inputs, *model.graph.outputs), (*graph.inputs.values(), *graph.outputs.values()), strict=False
    )
    types = ((_FLOATS.get(value.dtype), variable) for value, variable in pairs if variable.is_tensor)
    return next((own for own, variable in types if own not in (None, variable.dtype)), None)


def _read(path: Path, graph: Graph, *, may_be_float: bool) -> ir.Model:
    if not path.is_file():
        raise FxqError(f"There is no file {path}. Write it with `export` first.")
    try:
        model = ir.load(path, format="protobuf")
    except Exception as error:  # protobuf's, or onnx_ir's
        raise FxqError(f"{path} is cut short, or is not ONNX ({first_line(error)}). Export it again.") from error
    if (names := [value.name for value in model.graph.inputs]) != list(graph.inputs):
        raise FxqError(f"{path} takes {names}, but the model {list(graph.inputs)}. Pass the file that it exported.")
    read = (value for node in model.graph.all_nodes() for value in node.inputs if value and value.is_initializer())
    has_codes = any(value.dtype and value.dtype.bitwidth <= 16 and value.dtype != ir.DataType.BOOL for value in read)
    if not (has_codes or may_be_float) and any(op.quantizer for op in graph.operations.values()):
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
