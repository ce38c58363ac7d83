"""The speed and size of a file, beside its float form."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from fxq.ir.graph import Graph
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.sessions import Session
from fxq.planning.insertion import without_quantizers

_ROUNDS, _MOST_SECONDS = 21, 5.0


def runnable_format(backend: OnnxBackend) -> str:
    return "ncnn" if backend.target.runtime == "ncnn" else "qdq"


def export_float(graph: Graph, backend: OnnxBackend, path: Path, sizes: dict[str, int] | None = None) -> None:
    from fxq.onnx.onnx_file import write_onnx  # importing the ONNX libraries takes seconds

    write_onnx(without_quantizers(graph), backend, path, file_format=runnable_format(backend), sizes=sizes)


def latencies(sessions: Sequence[Session], inputs: Sequence[Tensor]) -> list[float]:
    """Median milliseconds. The sessions take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _MOST_SECONDS
    while len(times[0]) < 3 or (len(times[0]) < _ROUNDS and time.perf_counter() < deadline):
        for run, own in zip(sessions, times, strict=True):
            start = time.perf_counter()
            run(inputs)
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own[1:]) for own in times]


def megabytes(path: Path) -> float:
    """Of a file with its tensors, or of those in a folder."""
    files = path.glob("*.onnx*") if path.is_dir() else (path, path.with_name(f"{path.name}.data"))
    return sum(file.stat().st_size for file in files if file.exists()) / 1e6
