"""Which axes of the inputs are dynamic, and under what conditions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fxq._support import internals
from fxq.capture.branches import Branch, Place
from fxq.errors import FxqError, suggest
from fxq.ir import conditions
from fxq.ir.signature import Input

# For each input, its dynamic axes, each with the user's name for it or "".
Axes = dict[str, dict[int, str]]
DynamicShapes = Mapping[str, Any] | Sequence[Any] | None

_USAGE = "dynamic_shapes maps input names to their dynamic axes, such as {'x': [0, 2, 3]} or {'x': {0: 'batch'}}"


def batch_axes(inputs: Mapping[str, Tensor]) -> Axes:
    return {name: {0: ""} if tensor.dim() else {} for name, tensor in inputs.items()}


def default_axes(model: nn.Module, inputs: Mapping[str, Tensor]) -> Axes:
    """The batch axis, and the length of sequences. Offering too many is harmless: the model fixes what it must."""
    lengths = {tensor.shape[1] for tensor in inputs.values() if tensor.dim() == 2 and not tensor.is_floating_point()}
    # These layers put the batch first or second, and a recurrent state has it second.
    is_sequential = any(isinstance(module, nn.RNNBase | nn.MultiheadAttention) for module in model.modules())
    axes = batch_axes(inputs)
    for name, tensor in inputs.items():
        axes[name] |= {axis: "" for axis, size in enumerate(tensor.shape) if size in lengths}
        axes[name] |= {1: ""} if is_sequential and tensor.dim() in (2, 3) else {}
    return axes


def requested_axes(dynamic_shapes: DynamicShapes, inputs: Mapping[str, Tensor]) -> Axes:
    """The axes of those inputs that the user spoke of, in fxq's spelling or in torch.export's."""
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(inputs):
        dynamic_shapes = dict(zip(inputs, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping | None):
        raise FxqError(f"{_USAGE}, not {dynamic_shapes!r}.")
    axes: Axes = {}
    for name, spec in (dynamic_shapes or {}).items():
        if name not in inputs:
            raise FxqError(f"dynamic_shapes names {name!r}, which is not an input. {suggest(name, inputs)}")
        if isinstance(spec, tuple | list):
            spec = dict.fromkeys(spec, "") if all(type(item) is int for item in spec) else dict(enumerate(spec))
        rank = inputs[name].dim()
        if not isinstance(spec, Mapping | None) or any(axis not in range(-rank, rank) for axis in spec or ()):
            raise FxqError(f"{_USAGE}. {name!r} has {rank} axes, which {spec!r} does not fit.")
        axes[name] = {
            axis % rank: dim if isinstance(dim, str) else getattr(dim, "__name__", "")
            for axis, dim in (spec or {}).items()
            if dim is not None and dim != Dim.STATIC
        }
    return axes


@dataclass(frozen=True)
class Interface:
    """What a program takes.

    Attributes:
        conditions: on the sizes of the inputs, as the tracer found them.
        branches: those that the model's code sets, each with its place and outcome.
    """

    inputs: tuple[Input, ...]
    conditions: tuple[str, ...]
    branches: dict[str, tuple[Place, bool]]


def describe_inputs(
    program: ExportedProgram, examples: Mapping[str, Tensor], wanted: Axes, branches: Sequence[Branch] | None
) -> Interface:
    """From the program's own symbolic `examples`. Without `branches`, any guard may stand for one."""
    names: dict[Any, str] = {}
    sizes: dict[str, int] = {}
    inputs = []
    for name, example in examples.items():
        shape = tuple(map(internals.example_of, example.shape))
        axes: dict[int, str] = {}
        for axis, size in enumerate(example.shape):
            if (expression := internals.expression_of(size)) is not None:
                label = re.sub(r"\W|^(?=\d)", "_", wanted.get(name, {}).get(axis) or _label(axis, example.dim()))
                # Where the model broadcasts one input against another, tracing does not tie their batch axes.
                is_same_batch = label == "batch" and sizes.get(label) == shape[axis] and _is_mask(name)
                if expression not in names:
                    is_free = label not in sizes or is_same_batch
                    names[expression] = label if is_free else re.sub(r"\W", "_", f"{name}_{label}")
                axes[axis] = names[expression]
                sizes[axes[axis]] = shape[axis]
        inputs.append(Input(name, shape, example.dtype, axes))
    symbols, first = {str(expression): name for expression, name in names.items()}, next(iter(examples.values()))

    def named(text: str) -> str:
        return conditions.substituted(text, symbols)

    guards = list(map(named, _guards(program, first, names, knows_branches=branches is not None)))
    ways = {
        named(internals.as_settled(branch.condition, first)): (branch.place, branch.outcome)
        for branch in branches or ()
    }
    # Under a condition that cannot be checked, an axis is right only at the example's size.
    uncheckable = [text for text in (*guards, *ways) if not _is_checkable(text, sizes)]
    fixed = {
        name: sizes[name]
        for text in uncheckable
        if not conditions.is_assumed(text)
        for name in re.findall(r"\w+", text)
        if name in sizes
    }

    def left_open(texts: Iterable[str]) -> dict[str, str]:
        settled = {text: conditions.substituted(text, fixed) for text in texts if text not in uncheckable}
        return {text: new for text, new in settled.items() if conditions.axes_in(new)}

    return Interface(
        tuple(replace(each, axes={a: name for a, name in each.axes.items() if name not in fixed}) for each in inputs),
        tuple(dict.fromkeys(left_open(guards).values())),
        {new: ways[text] for text, new in left_open(ways).items()},
    )


def _is_mask(name: str) -> bool:
    return name.endswith(("attention_mask", "padding_mask", "token_type_ids"))


def _label(axis: int, rank: int) -> str:
    labels = {2: ("batch", "length"), 3: ("batch", "length"), 4: ("batch", "channels", "height", "width")}
    return dict(enumerate(labels.get(rank, ("batch",)))).get(axis, f"axis{axis}")


def _guards(program: ExportedProgram, example: Tensor, names: Mapping[Any, str], *, knows_branches: bool) -> list[str]:
    if not names:
        return []
    found = []
    for guard in internals.size_guards(example):
        if not _is_about_strides(text := internals.as_python(guard)):
            is_assumed = knows_branches and not internals.may_steer_a_trace(guard)
            found.append(conditions.assumed(text) if is_assumed else text)
    found += [f"{name} == {internals.as_python(size)}" for size, name in names.items() if not size.is_symbol]
    for symbol, bounds in program.range_constraints.items():
        found += [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower > 2)
        found += [f"{symbol} <= {bounds.upper}"] * bool(bounds.upper.is_Integer)
    return found


def _is_about_strides(guard: str) -> bool:
    """Tracing assumes everywhere that sizes are not 0 or 1, to pick strides. Results do not depend on that."""
    pattern = r"(!= [01]|> [01]|>= [012])\b(?!\.| [*+/%-])|^[01] < |^\(?(\d+)\*\w+\)? != \2$"
    return "%" not in guard and re.search(pattern, guard) is not None


def _is_checkable(condition: str, sizes: Mapping[str, int]) -> bool:
    try:
        conditions.holds(condition, sizes)
    except (ValueError, SyntaxError):
        return False
    return True
