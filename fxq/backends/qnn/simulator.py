"""Qualcomm's simulator of the NPU. It comes with ONNX Runtime's QNN provider for Linux on x86-64."""

import functools
import importlib.util
import platform
from collections import Counter
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.onnx.sessions import PlainSession

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


def is_installed() -> bool:
    is_simulated = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return is_simulated and importlib.util.find_spec("onnxruntime_qnn") is not None


class Simulator(PlainSession):
    """What the NPU does not take runs on the CPU, as it would on a device."""

    title = "Qualcomm's simulator of the NPU"
    exact_db = 45.0  # it rescales with about 11 bits, and interpolates curves from a table
    _OPTIMIZATIONS = "ORT_ENABLE_ALL"

    def __init__(self, path: Path, chip: int) -> None:
        self._chip = chip
        super().__init__(path)

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        return Counter(node.op_type for node in self._nodes(on_npu=True)), Counter()

    def fallbacks(self) -> list[str]:
        return [f"{node.name} ({node.op_type})" for node in self._nodes(on_npu=False)]

    def _nodes(self, *, on_npu: bool) -> list[Any]:
        parts = self._session.get_provider_graph_assignment_info()
        nodes = (node for part in parts if (part.ep_name == _provider().EP_NAME) == on_npu for node in part.get_nodes())
        return [node for node in nodes if node.op_type not in _CONVERSIONS]

    def _start(self, runtime: Any, path: Path, options: Any) -> Any:
        provider = _provider()
        devices = [device for device in runtime.get_ep_devices() if device.ep_name == provider.EP_NAME]
        settings = {"backend_path": provider.get_qnn_htp_path(), "soc_model": str(self._chip)}
        options.add_provider_for_devices(devices, settings | {"offload_graph_io_quantization": "0"})
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return runtime.InferenceSession(path, options, enable_fallback=False)


@functools.cache
def _provider() -> Any:
    runtime, provider = require("onnxruntime", "qnn"), require("onnxruntime_qnn", "qnn")
    if not any(device.ep_name == provider.EP_NAME for device in runtime.get_ep_devices()):  # the program may have
        runtime.register_execution_provider_library(provider.EP_NAME, provider.get_library_path())
    return provider
