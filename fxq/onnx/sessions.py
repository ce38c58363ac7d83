"""Running a file. ONNX Runtime, without its optimizations, stands in for any runtime that is not at hand."""

import ctypes
import math
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.execution.artifacts import Session

_INTEGER_NODES = ("QLinear", "QGemm", "QAttention", "MatMulInteger", "ConvInteger", "DynamicQuantizeM", "MatMulNBits")
_BFLOAT16 = 16  # ONNX's number for it. NumPy has no such type, so it travels as bits


class PlainSession(Session):
    """Runs node by node, as ONNX defines each."""

    title, exact_db, has_real_speed = "ONNX Runtime, standing in without optimizations", 80.0, False
    _OPTIMIZATIONS = "ORT_DISABLE_ALL"

    def __init__(self, path: Path) -> None:
        self._path, self._session = path, self._open(path)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        names = [described.name for described in self._session.get_inputs()]
        tensors = [tensor.cpu().contiguous() for tensor in inputs]  # the runtime reads their memory in place
        values = {name: _to_runtime(tensor) for name, tensor in zip(names, tensors, strict=True)}
        return [_from_runtime(output) for output in self._session.run_with_ort_values(None, values)]

    def _open(self, path: Path, optimized: Path | None = None) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require("onnxruntime", "onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or one session would slow the other
        options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, self._OPTIMIZATIONS)
        if optimized:
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "tensors")
        return self._start(runtime, path, options)

    def _start(self, runtime: Any, path: Path, options: Any) -> Any:
        return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OptimizingSession(PlainSession):
    title, has_real_speed = "ONNX Runtime", True
    _OPTIMIZATIONS = "ORT_ENABLE_ALL"

    @property
    def inputs(self) -> dict[str, list[Any]]:
        """Their shapes, by name."""
        return {described.name: described.shape for described in self._session.get_inputs()}

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        import onnx

        with tempfile.TemporaryDirectory() as folder:
            self._open(self._path, optimized := Path(folder, "optimized.onnx"))
            types = [node.op_type for node in onnx.load(optimized, load_external_data=False).graph.node]
        integer = Counter(type for type in types if type.startswith(_INTEGER_NODES))
        products = (type for type in types if any(word in type for word in ("Conv", "Gemm", "MatMul")))
        return integer, Counter(type for type in products if type not in integer)


def _to_runtime(tensor: Tensor) -> Any:
    values = require("onnxruntime", "onnxruntime").OrtValue
    if tensor.dtype == torch.bfloat16:
        return values.ortvalue_from_numpy_with_onnx_type(tensor.view(torch.uint16).numpy(), _BFLOAT16)
    return values.ortvalue_from_numpy(tensor.numpy())


def _from_runtime(value: Any) -> Tensor:
    if value.element_type() != _BFLOAT16:
        return torch.from_numpy(np.array(value.numpy()))
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape())), np.uint16)
    return torch.from_numpy(bits.reshape(value.shape()).copy()).view(torch.bfloat16)
