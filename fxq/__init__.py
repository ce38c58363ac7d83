"""One call from a PyTorch model to a fast, accurate int8 ONNX file."""

import importlib
from typing import TYPE_CHECKING, Any

from fxq.errors import AccuracyWarning, FxqError, SpeedWarning

if TYPE_CHECKING:
    from fxq import stages
    from fxq.analysis.report import Report
    from fxq.analysis.verification import Verification
    from fxq.api.analyzing import analyze
    from fxq.api.pipeline import prepare_qat, quantize
    from fxq.api.quantized import PartlyQuantizedModel, QuantizedModel
    from fxq.api.saving import load
    from fxq.api.targets import Target
    from fxq.api.trainable import TrainableModel
    from fxq.api.verifying import verify
    from fxq.capture.recording import record
    from fxq.capture.tracing import trace
    from fxq.ir.graph import Graph
    from fxq.ir.operators import register_operator
    from fxq.ir.views import Operation, Variable
    from fxq.numerics.formats import Format
    from fxq.passes.protocol import Pass
    from fxq.planning.backend import Backend
    from fxq.planning.kernels import Kernel
    from fxq.planning.schemes import Scheme
    from fxq.rewrite.engine import normalize
    from fxq.rewrite.pattern import Pattern, Rule

__all__ = [
    "AccuracyWarning",
    "Backend",
    "Format",
    "FxqError",
    "Graph",
    "Kernel",
    "Operation",
    "PartlyQuantizedModel",
    "Pass",
    "Pattern",
    "QuantizedModel",
    "Report",
    "Rule",
    "Scheme",
    "SpeedWarning",
    "Target",
    "TrainableModel",
    "Variable",
    "Verification",
    "analyze",
    "load",
    "normalize",
    "prepare_qat",
    "quantize",
    "record",
    "register_operator",
    "stages",
    "trace",
    "verify",
]

# Names load on first use, so that `import fxq` and `fxq --help` do not wait for PyTorch.
_HOMES = {
    "Backend": "planning.backend",
    "Format": "numerics.formats",
    "Graph": "ir.graph",
    "Kernel": "planning.kernels",
    "Operation": "ir.views",
    "PartlyQuantizedModel": "api.quantized",
    "Pass": "passes.protocol",
    "Pattern": "rewrite.pattern",
    "QuantizedModel": "api.quantized",
    "Report": "analysis.report",
    "Rule": "rewrite.pattern",
    "Scheme": "planning.schemes",
    "Target": "api.targets",
    "TrainableModel": "api.trainable",
    "Variable": "ir.views",
    "Verification": "analysis.verification",
    "analyze": "api.analyzing",
    "load": "api.saving",
    "normalize": "rewrite.engine",
    "prepare_qat": "api.pipeline",
    "quantize": "api.pipeline",
    "record": "capture.recording",
    "register_operator": "ir.operators",
    "trace": "capture.tracing",
    "verify": "api.verifying",
}


def __getattr__(name: str) -> Any:
    if name == "stages":
        return importlib.import_module("fxq.stages")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fxq.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fxq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
