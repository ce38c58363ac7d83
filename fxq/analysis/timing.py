"""The speed and size of a file, beside its float form."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fxq.execution.artifacts import Artifact
from fxq.execution.batches import Batch
from fxq.execution.comparing import Run
from fxq.ir.graph import Graph
from fxq.planning.backend import Backend
from fxq.planning.insertion import without_quantizers

_ROUNDS, _MOST_SECONDS = 21, 5.0


class Timing(NamedTuple):
    milliseconds: float | None
    float_milliseconds: float | None
    float_megabytes: float


def beside_float(artifact: Artifact, batch: Batch) -> Timing:
    """What cannot be timed is left out."""
    session, in_float = artifact.session, weight_megabytes(artifact.graph)
    if not session.has_real_speed:
        return Timing(None, None, in_float)
    if artifact.backend._has_float:
        with tempfile.TemporaryDirectory() as folder, suppress(Exception):  # `write` need not take a float graph
            path = Path(folder, artifact.path.name)
            if artifact.path.is_dir():
                path.mkdir()
            artifact.backend.write(float_graph(artifact.graph, artifact.backend), path, **artifact.float_options)
            quantized, plain = latencies([session, artifact.open(path)], batch.inputs)
            return Timing(quantized, plain, megabytes(path))
    return Timing(latencies([session], batch.inputs)[0], None, in_float)


def float_graph(graph: Graph, backend: Backend) -> Graph:
    (plain := without_quantizers(graph))._adopt(backend._plan_for(plain))
    return plain


def latencies(sessions: Sequence[Run], inputs: Sequence[Tensor]) -> list[float]:
    """Median milliseconds. The sessions take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _MOST_SECONDS
    while len(times[0]) < 3 or (len(times[0]) < _ROUNDS and time.perf_counter() < deadline):
        for run, taken in zip(sessions, times, strict=True):
            start = time.perf_counter()
            run(inputs)
            taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken[1:]) for taken in times]


def megabytes(path: Path) -> float:
    """Of a file with its tensors, or of a folder; of a transformers model's, without its tokenizer."""
    weights = [*path.glob("*.onnx*")] or [*path.glob("model*.safetensors")]
    files = weights or [*path.rglob("*")] or [path, path.with_name(f"{path.name}.data")]
    return sum(file.stat().st_size for file in files if file.is_file()) / 1e6


def weight_megabytes(graph: Graph) -> float:
    return sum(variable.value.nbytes for variable in graph.variables.values() if variable.is_parameter) / 1e6
