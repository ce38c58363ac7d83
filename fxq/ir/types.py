"""The types of a graph's values, and their inference.

Types describe the example that the graph was captured with. A size that depends on data is None.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from fxq._support import internals
from fxq._support.internals import example_of
from fxq._support.precision import without_autocast
from fxq._support.result_shapes import RESULT_SHAPES
from fxq._support.threads import exclusively


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int | None, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"


@dataclass(frozen=True)
class ScalarType:
    """A Python number, such as the size of a dynamic axis."""

    example: int | float | bool | None
    dtype: torch.dtype

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")


Type: TypeAlias = "TensorType | ScalarType | tuple[Type, ...] | None"


def type_of(value: object) -> Type:
    match value:
        case Tensor():
            return TensorType(tuple(example_of(size) for size in value.shape), value.dtype)
        case bool() | torch.SymBool():
            return ScalarType(example_of(value), torch.bool)
        case int() | torch.SymInt():
            return ScalarType(example_of(value), torch.int64)
        case float() | torch.SymFloat():
            return ScalarType(example_of(value), torch.float64)
        case tuple() | list():
            return tuple(type_of(item) for item in value)
    return None


def infer(target: Callable[..., Any], arguments: tuple[Any, Any], pending: Mapping[fx.Node, Type]) -> Type:
    """The type of `target(*args, **kwargs)`. `pending` holds the types of nodes that an edit is about to change."""

    def stand_in(node: fx.Node) -> Any:
        if (kind := pending.get(node, node.meta["type"])) is None and node.op == "get_attr":
            return node.graph.owning_module.get_submodule(str(node.target))  # type: ignore[union-attr]
        return _fake(kind)

    with exclusively(), internals.fake_tensors(), torch.no_grad(), without_autocast():
        args, kwargs = fx.map_arg(arguments, stand_in)
        _check_float_types(target, args)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        return type_of(RESULT_SHAPES.get(target, target)(*args, **kwargs))


def _check_float_types(target: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """The real kernels of these operators promote nothing, which their fake ones overlook."""
    is_strict = internals.operator_name(target).startswith(("conv", "linear", "matmul", "mm", "bmm", "addmm"))
    if is_strict and len({arg.dtype for arg in args if isinstance(arg, Tensor)}) > 1:
        raise TypeError("its inputs must have one dtype")


def _fake(kind: Type) -> Any:
    match kind:
        case TensorType(shape, dtype):
            sizes = [internals.unknown_number() if size is None else size for size in shape]
            return torch.empty(sizes, dtype=dtype, device="cpu")
        case ScalarType(example, dtype):
            return internals.unknown_number(dtype) if example is None else example
        case tuple():
            return tuple(_fake(item) for item in kind)
    return None
