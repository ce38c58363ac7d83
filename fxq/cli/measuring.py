"""Measuring exported files in ONNX Runtime."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fxq.cli.extras import require
from fxq.export.onnx_file import write_onnx
from fxq.ir.graph import Graph
from fxq.model import QuantizedModel
from fxq.targets.runtimes import target_from

Session = Callable[[Sequence[Tensor]], list[Any]]

_ROUNDS, _MOST_SECONDS = 21, 5.0


def open_session(path: Path) -> Session:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = require("onnxruntime", "onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or one session would slow the other
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [described.name for described in session.get_inputs()]
    return lambda inputs: session.run(None, {name: t.cpu().numpy() for name, t in zip(names, inputs, strict=True)})


def export_float(quantized: QuantizedModel, path: Path) -> None:
    graph: Graph = quantized.graph._fork()
    for op in list(graph.operations.values()):
        if op.quantizer:
            graph.remove(op)
    write_onnx(graph, target_from(quantized.target), path)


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
    return sum(file.stat().st_size for file in (path, path.with_name(f"{path.name}.data")) if file.exists()) / 1e6
