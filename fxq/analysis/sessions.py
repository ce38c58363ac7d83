"""Running and timing files in the runtimes that install from PyPI."""

import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.calibration.feeds import Feed
from fxq.errors import FxqError, first_line
from fxq.ir.graph import Graph
from fxq.quant.placement import without_quantizers
from fxq.targets.target import Target

_ROUNDS, _MOST_SECONDS = 21, 5.0


class Session(Protocol):
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        """By type, the operators that run on integers, and the convolutions and matrix products that do not."""


def open_session(path: Path, runtime: str = "onnxruntime") -> Session:
    """A runtime that is not at hand is stood in for by ONNX Runtime, node by node."""
    try:
        return _OpenVino(path) if runtime == "openvino" else _OnnxRuntime(path, optimize=runtime == "onnxruntime")
    except FxqError:
        raise
    except Exception as error:  # a runtime's errors share no base class
        raise FxqError(f"The runtime cannot open {path}: {first_line(error)}. Export it again.") from error


class _OnnxRuntime:
    def __init__(self, path: Path, *, optimize: bool) -> None:
        self._path, self._optimize = path, optimize
        self._session = self._open("")

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        names = [described.name for described in self._session.get_inputs()]
        outputs = self._session.run(None, {name: t.cpu().numpy() for name, t in zip(names, inputs, strict=True)})
        return [torch.from_numpy(np.asarray(output)) for output in outputs]

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        import onnx

        with tempfile.TemporaryDirectory() as folder:
            self._open(path := str(Path(folder, "optimized.onnx")))
            types = [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
        is_integer = (
            "QLinear",
            "QGemm",
            "QAttention",
            "MatMulInteger",
            "ConvInteger",
            "DynamicQuantizeM",
            "MatMulNBits",
        )
        integer = Counter(type for type in types if type.startswith(is_integer))
        return integer, Counter(
            t for t in types if t not in integer and any(w in t for w in ("Conv", "Gemm", "MatMul"))
        )

    def _open(self, optimized_path: str) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require("onnxruntime", "onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or one session would slow the other
        if not self._optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if optimized_path:
            options.optimized_model_filepath = optimized_path
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "tensors")
        return runtime.InferenceSession(self._path, options, providers=["CPUExecutionProvider"])


class _OpenVino:
    def __init__(self, path: Path) -> None:
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        self._model = (
            import_openvino().Core().compile_model(path, "CPU", settings | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0})
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(output) for output in self._model([t.cpu().numpy() for t in inputs]).to_tuple()]

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        integer, floating = Counter[str](), Counter[str]()
        for node in self._model.get_runtime_model().get_ordered_ops():
            type, precision = (node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision"))
            if type in ("Convolution", "Deconvolution", "FullyConnected", "MatMul"):
                (integer if precision in ("u8", "i8") else floating)[type] += 1
        return integer, floating


def import_openvino() -> Any:
    """Without its converter, which fxq does not need and which sends telemetry."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules["openvino.tools"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules["openvino.tools"]


def export_float(graph: Graph, target: Target, path: Path, sizes: dict[str, int] | None = None) -> None:
    from fxq.export.onnx_file import write_onnx  # importing the ONNX libraries takes seconds

    write_onnx(without_quantizers(graph), target, path, sizes=sizes)


def resized(graph: Graph, feed: Feed, sizes: dict[str, int]) -> Feed:
    """Cut or repeated along the axes that a file fixes."""
    tensors = list(feed.inputs)
    for index, described in enumerate(graph._signature.inputs):
        for axis, name in described.axes.items():
            if name in sizes:
                picked = torch.arange(sizes[name], device=tensors[index].device) % tensors[index].shape[axis]
                tensors[index] = tensors[index].index_select(axis, picked)
    return Feed.of(graph, tensors)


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
