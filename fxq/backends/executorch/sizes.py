"""The sizes that a file takes. Its memory is planned beforehand, so each dynamic axis has a bound."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fxq._support import internals
from fxq.ir import conditions
from fxq.ir.signature import Signature

_LEAST_BATCH, _LEAST_LENGTH = 16, 128  # of the bounds that the user does not give
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add, "Sub": torch.sub, "Mult": torch.mul, "Div": torch.div, "Mod": torch.remainder, "Pow": torch.pow,
    "FloorDiv": torch.floor_divide, "USub": torch.neg, "Not": torch.logical_not, "And": torch.logical_and,
    "Or": torch.logical_or, "Eq": torch.eq, "NotEq": torch.ne, "Lt": torch.lt, "LtE": torch.le, "Gt": torch.gt,
    "GtE": torch.ge, "min": torch.minimum, "max": torch.maximum, "sym_float": torch.clone,
}  # fmt: skip


def default_bounds(signature: Signature) -> dict[str, int]:
    batch = signature.inputs[0].axes.get(0)
    return {
        name: max(size, _LEAST_BATCH) if name == batch else max(2 * size, _LEAST_LENGTH)
        for name, size in signature.dynamic_sizes.items()
    }


def with_bounds(signature: Signature, bounds: Mapping[str, int]) -> Signature:
    """Its example lies within them."""
    inputs = [
        dataclasses.replace(
            spec, shape=tuple(min(n, bounds.get(spec.axes.get(axis, ""), n)) for axis, n in enumerate(spec.shape))
        )
        for spec in signature.inputs
    ]
    limits = (f"{name} <= {bound}" for name, bound in bounds.items())
    return dataclasses.replace(signature, inputs=tuple(inputs), conditions=(*signature.conditions, *limits))


def fixed_axes(program: ExportedProgram, signature: Signature) -> dict[str, int]:
    """The dynamic axes that a lowered program has lost, each with its size. It unrolls a recurrent layer, for one."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    shapes = (nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs)
    return {
        name: int(shape[axis])
        for spec, shape in zip(signature.inputs, shapes, strict=True)
        for axis, name in spec.axes.items()
        if internals.expression_of(shape[axis]) is None
    }


def checking_sizes(signature: Signature) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
    """From an output and the inputs to that output. It fails on sizes at which the model would take another path.

    Lowering drops assertions, so it looks up a zero at an index that is out of range there. It computes on tensors,
    of which tracing assumes nothing.
    """
    needed = [text for text in signature.conditions if conditions.axes_in(text) and not conditions.is_assumed(text)]

    def apply(name: str, *operands: Any) -> Tensor:
        tensors = (x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64) for x in operands)
        return (_OPERATIONS.get(name) or getattr(torch, name))(*tensors)

    def checked(output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if not needed:
            return output
        pairs = zip(signature.inputs, inputs, strict=True)
        sizes = {name: tensor.shape[axis] for spec, tensor in pairs for axis, name in spec.axes.items()}
        holds = functools.reduce(torch.logical_and, [conditions.interpret(text, sizes, apply) for text in needed])
        return output + output.new_zeros(1).index_select(0, holds.logical_not().long().reshape(1)).reshape(())

    return checked
