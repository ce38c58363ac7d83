"""Sparing PyTorch's ONNX exporter work that changes nothing. `tests/test_internals.py` holds it to the same result."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import onnxscript
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.onnx._internal.fx.passes import type_promotion

_from_torchlib = ONNXRegistry.from_torchlib
_Promotion = type_promotion._TypePromotionInterpreter
_run_node = _Promotion.run_node


@contextmanager
def exporting_quickly() -> Iterator[None]:
    with (
        patch.object(ONNXRegistry, "from_torchlib", classmethod(_copied_registry)),
        patch.object(_Promotion, "run_node", _promoted),
        # Each traced node would get a stack trace, and a test of its strides. PyTorch 2.11 has no such switch.
        patch.object(fx.config, "do_not_emit_stack_traces", True, create=True),
        patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None),
    ):
        yield


def _copied_registry(_: type, /, **options: Any) -> ONNXRegistry:
    registry = copy.copy(_registry(**options))
    registry.functions = {target: list(entries) for target, entries in registry.functions.items()}
    return registry


@cache
def _registry(**options: Any) -> ONNXRegistry:
    """The source of every translation would be parsed, just for the name of its domain."""
    with patch.object(onnxscript.TracedOnnxFunction, "function_ir", property(lambda function: function.opset)):
        return _from_torchlib(**options)


def _promoted(interpreter: Any, node: fx.Node) -> Any:
    """To find the casts that ONNX needs, every node would run again, even one that cannot mix types."""
    is_known = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)
    if is_known and not type_promotion.get_type_promotion_rule(node, interpreter.type_promotion_table):
        return node.meta["val"]
    return _run_node(interpreter, node)
