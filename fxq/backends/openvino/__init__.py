"""Intel's OpenVINO, on the CPU."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.errors import FxqError
from fxq.ir.layers import Layer
from fxq.ir.operators import AVERAGE_POOLS
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.chip import Chip
from fxq.onnx.sessions import Session

# By default it computes in bfloat16 or float16 where the CPU can, and rounds the input of a weight-only layer to int8.
_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_FAR_START = -(2**31)
_LONGEST_CAUSE = 600


class OpenVino(OnnxBackend):
    title, runs_here = "OpenVINO", True
    exact_db = 30.0  # what bfloat16 leaves of a deep network

    def widest_weights(self, layer: Layer) -> int:
        """It has no kernel for unsigned weights, and pads odd channels, which shifts the pairs."""
        target = self.target
        if not target.saturates_pairs or layer.kind == "linear" or layer.is_depthwise:
            return target.widest_weights
        is_pairable = layer.kind == "conv" and not layer.reads_pixels and layer.weight.shape[1] % 2 == 0
        return min(target.widest_weights, 8 if is_pairable else 7)

    def grid_before(self, op: Operation) -> Variable | None:
        """It would pool floats. Rounding keeps order, so it may as well come before a max pool."""
        if not op.type.startswith("max_pool") or not passes_scale(op) or op.inputs[0].quantizer:
            return None
        site = op.output.sole_consumer if op.inputs[0].sole_consumer else None
        return site.output if site and isinstance(site.quantizer, ActivationQuantizer) else None

    def steer_clear(self, graph: Any) -> None:
        """It drops a Slice from 0 before a GatherElements, and then refuses the shapes. A far start means 0 too."""
        import onnx_ir as ir  # importing the ONNX libraries takes seconds

        for node in graph.all_nodes():
            is_gathered = node.op_type == "Slice" and any(n.op_type == "GatherElements" for n in node.successors())
            if is_gathered and (starts := node.inputs[1].const_value) is not None and not starts.numpy().any():
                far = ir.node("Constant", [], {"value": ir.tensor(starts.numpy() + _FAR_START)})
                node.prepend(far)
                node.replace_input_with(1, far.outputs[0])

    def in_full_precision(self) -> OnnxBackend:
        return _InFullPrecision(self.target)

    def _session(self, path: Path) -> Session:
        return _Session(path, {})


class _InFullPrecision(OnnxBackend):
    title = f"OpenVINO with the settings {_FULL_PRECISION}"

    def _session(self, path: Path) -> Session:
        return _Session(path, _FULL_PRECISION)


class _Session:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        try:
            self._model = import_openvino().Core().compile_model(path, "CPU", {**settings, **threads})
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

    def fallbacks(self) -> list[str]:
        return []


def import_openvino() -> Any:
    """Without its converter, which fxq does not need and which sends telemetry."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules["openvino.tools"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules["openvino.tools"]


_TARGET = Chip(
    "openvino",
    schemes=["w8a8", "w8"],
    bias_bits=None,
    integer_layers=["conv", "conv_transpose", "linear"],
    integer_operators=AVERAGE_POOLS,
    quantizes_skips=True,
    saturates_pairs=True,
    runtime="openvino",
)
BACKENDS = [OpenVino(_TARGET)]
