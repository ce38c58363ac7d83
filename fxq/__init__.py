"""One call from a PyTorch model to a fast, accurate int8 ONNX file."""

import importlib
from typing import TYPE_CHECKING, Any

from fxq.errors import AccuracyWarning, FxqError

if TYPE_CHECKING:
    from fxq import stages
    from fxq.api import quantize
    from fxq.capture.tracing import trace
    from fxq.ir.graph import Graph
    from fxq.ir.operators import register_operator
    from fxq.ir.views import Operation, Variable
    from fxq.model import PartlyQuantizedModel, QuantizedModel
    from fxq.numerics.formats import Format
    from fxq.rewrite.engine import normalize
    from fxq.rewrite.pattern import Pattern, Rule
    from fxq.saving import load
    from fxq.targets.schemes import Scheme

__all__ = [
    "AccuracyWarning",
    "Format",
    "FxqError",
    "Graph",
    "Operation",
    "PartlyQuantizedModel",
    "Pattern",
    "QuantizedModel",
    "Rule",
    "Scheme",
    "Variable",
    "load",
    "normalize",
    "quantize",
    "register_operator",
    "stages",
    "trace",
]

# Names load on first use, so that `import fxq` and `fxq --help` do not wait for PyTorch.
_HOMES = {
    "Format": "numerics.formats",
    "Graph": "ir.graph",
    "Operation": "ir.views",
    "PartlyQuantizedModel": "model",
    "Pattern": "rewrite.pattern",
    "QuantizedModel": "model",
    "Rule": "rewrite.pattern",
    "Scheme": "targets.schemes",
    "Variable": "ir.views",
    "load": "saving",
    "normalize": "rewrite.engine",
    "quantize": "api",
    "register_operator": "ir.operators",
    "trace": "capture.tracing",
}


def __getattr__(name: str) -> Any:
    if name == "stages":
        return importlib.import_module("fxq.stages")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fxq.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fxq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
