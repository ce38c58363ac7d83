"""Which operators a graph may hold by name, and what they mean to quantization."""

import importlib
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from fxq._support import internals
from fxq._support.internals import OpOverload
from fxq.errors import FxqError, check_choice, suggest
from fxq.ir import schema

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVOLUTIONS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
AVERAGE_POOLS = ("avg_pool2d", "adaptive_avg_pool2d")
CLAMPS = ("relu", "clamp")
# Every output element is an element of the first input, so it keeps that scale and zero point.
PASSING = frozenset({
    "chunk", "flatten", "max_pool1d", "max_pool2d", "max_pool3d", "permute", "pixel_shuffle", "reshape", "select",
    "slice", "split", "split_with_sizes", "squeeze", "transpose", "unflatten", "unsqueeze", "upsample_nearest1d",
    "upsample_nearest2d", "upsample_nearest3d",
})  # fmt: skip

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift getitem"
_SIZE_FUNCTIONS = "sym_max sym_min sym_int sym_float sym_not sym_ite sym_sum _sym_sqrt"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SIZE_FUNCTIONS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"higher_order.{name}": getattr(torch.ops.higher_order, name) for name in ("cond", "while_loop")},
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}

# Private operators skip checks of their arguments, so only those that capture yields are let in.
_PRIVATE_OPERATORS = frozenset({
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "_log_softmax", "_native_batch_norm_legit_no_training", "_softmax",
    "_to_copy", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa", "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "_weight_norm", "_local_scalar_dense", "_fft_r2c",
    "_fft_c2c", "_fft_c2r", "__and__", "__or__", "__xor__", "__lshift__", "__rshift__",
})  # fmt: skip
_TORCHVISION = ("deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool")
_BACKEND_WORDS = ("backward", "cudnn", "fbgemm", "miopen", "mkldnn", "quantize", "sparse", "unsafe_")
# Strings that pick a variant of the arithmetic. Any other, such as a file name, bars its operator.
_MODE_ARGUMENTS = frozenset({
    "UPLO", "approximate", "equation", "indexing", "interpolation", "mode", "norm", "ord", "p", "pad_mode", "padding",
    "reduce", "rounding_mode", "side",
})  # fmt: skip

Role = Literal["float", "passing", "weighted"]


@dataclass(frozen=True)
class CustomOperator:
    role: Role
    onnx: Callable[..., Any] | None  # fxq's own are decomposed before they are translated


CUSTOM: dict[Any, CustomOperator] = {}


def register_operator(operator: object, *, onnx: Callable[..., Any], role: Role = "float") -> None:
    """Teach fxq an operator made with `torch.library`, so that it exports and loads.

    Args:
        operator: the operator, such as `torch.ops.mine.shift`.
        onnx: its translation, a function of the same arguments that calls `onnxscript.opset21`.
        role: `"float"` computes in float. `"passing"` only moves or picks elements of its first input, so a scale
            passes through it. `"weighted"` has its first input quantized, and its second, a weight with output
            channels on axis 0.

    Raises:
        FxqError: if the operator is one of PyTorch's own, or changes its arguments.
    """
    check_choice("role", role, get_args(Role))
    overload = internals.as_overload(operator)
    if overload is None or overload.namespace == "aten":
        raise FxqError(f"{operator!r} is not an operator of your own. Define it with torch.library.custom_op.")
    if internals.schema_of(overload).is_mutable:
        raise FxqError(f"{overload} changes its arguments. Make it return new tensors.")
    CUSTOM[overload] = CustomOperator(role, onnx)


def type_name(target: Any) -> str:
    """`conv2d` for ATen's operators, `mine.shift` for other libraries', `operator.add` for arithmetic on sizes."""
    if isinstance(target, OpOverload):
        return f"{target.namespace}.{internals.operator_name(target)}".removeprefix("aten.")
    return _FUNCTION_NAMES.get(target, target.__name__).removeprefix("higher_order.")


def overloads(name: str) -> list[OpOverload]:
    """The pure operators that a type name can mean."""
    found = [target for target in CUSTOM if type_name(target) == name]
    found += filter(_is_pure, internals.aten_overloads(name))
    if not found and name in (f"torchvision.{known}" for known in _TORCHVISION):
        try:
            importlib.import_module("torchvision")  # which defines them
        except ModuleNotFoundError as error:
            raise FxqError(f"The operator {name!r} needs torchvision. Install it.") from error
        return [operator.attrgetter(name)(torch.ops).default]
    if not found:
        pure = sorted(other for other in internals.aten_names() if other != name and not other.endswith("_"))
        raise FxqError(f"{name!r} is neither a pure PyTorch operator nor a registered one. {suggest(name, pure)}")
    return found


def stored_name(target: Any) -> str:
    """The name under which `resolve` finds an operator again."""
    if target in _FUNCTION_NAMES:
        return _FUNCTION_NAMES[target]
    if isinstance(target, OpOverload) and (target in CUSTOM or _is_pure(target)):
        return str(target)
    raise FxqError(f"{target} cannot be saved: only pure tensor operators load. See fxq.register_operator for yours.")


def resolve(name: str) -> Callable[..., Any]:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    for target in overloads(name.removeprefix("aten.").rpartition(".")[0]):
        if str(target) == name:
            return target
    raise FxqError(f"{name!r} is not a pure operator of this PyTorch version.")


def _is_pure(target: OpOverload) -> bool:
    name, declared = internals.operator_name(target), internals.schema_of(target)
    if target.namespace == "torchvision":
        return name in _TORCHVISION
    return (
        target.namespace == "aten"
        and internals.has_kernel(target)
        and bool(declared.returns)
        and not declared.is_mutable
        and (name in _PRIVATE_OPERATORS or not name.startswith("_"))
        and not any(word in name for word in _BACKEND_WORDS)
        and all(p.name in _MODE_ARGUMENTS for p in schema.parameters(target) if schema.element_type(p) == "str")
    )
