"""Running files in OpenVINO."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.errors import FxqError
from fxq.execution.artifacts import Session

_LONGEST_CAUSE = 600


class _InFullPrecision(Session):
    settings: Mapping[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    title, exact_db = f"OpenVINO with the settings {settings}", 80.0

    def __init__(self, path: Path) -> None:
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        try:
            self._model = import_openvino().Core().compile_model(path, "CPU", {**self.settings, **threads})
        except RuntimeError as error:  # its first lines only name its own source files
            cause = " ".join(line for line in str(error).splitlines() if not line.startswith("Exception from"))
            raise FxqError(
                f"OpenVINO cannot open {path}: {cause[:_LONGEST_CAUSE].strip()}. Use other operators there, or another "
                "target."
            ) from error

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(output) for output in self._model([t.cpu().numpy() for t in inputs]).to_tuple()]

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        integer, floating = Counter[str](), Counter[str]()
        for node in self._model.get_runtime_model().get_ordered_ops():
            type, precision = (node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision"))
            if type in ("Convolution", "Deconvolution", "FullyConnected", "MatMul"):
                (integer if precision in ("u8", "i8") else floating)[type] += 1
        return integer, floating


class OpenVinoSession(_InFullPrecision):
    """By default it computes in bfloat16 or float16 where the CPU can, and rounds a weight-only layer's input."""

    settings: Mapping[str, Any] = {}
    title, precise = "OpenVINO", _InFullPrecision
    exact_db = 30.0  # what bfloat16 leaves of a deep network


def import_openvino() -> Any:
    """Without its converter, which fxq does not need and which sends telemetry."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules["openvino.tools"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules["openvino.tools"]
