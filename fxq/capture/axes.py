"""Which axes of the inputs are dynamic, and under what conditions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fxq._support import internals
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


def describe_inputs(
    program: ExportedProgram, examples: Mapping[str, Tensor], wanted: Axes
) -> tuple[tuple[Input, ...], tuple[str, ...]]:
    """The inputs, from the program's own symbolic `examples`, and the conditions that it puts on their sizes."""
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
    return tuple(inputs), _conditions(program, examples, names, sizes)


def _is_mask(name: str) -> bool:
    return name.endswith(("attention_mask", "padding_mask", "token_type_ids"))


def _label(axis: int, rank: int) -> str:
    labels = {2: ("batch", "length"), 3: ("batch", "length"), 4: ("batch", "channels", "height", "width")}
    return dict(enumerate(labels.get(rank, ("batch",)))).get(axis, f"axis{axis}")


def _conditions(
    program: ExportedProgram, examples: Mapping[str, Tensor], names: Mapping[Any, str], sizes: Mapping[str, int]
) -> tuple[str, ...]:
    if not names:
        return ()
    symbols = {str(expression): name for expression, name in names.items()}
    found = list(map(internals.as_python, internals.size_guards(next(iter(examples.values())))))
    found += [f"{name} == {internals.as_python(size)}" for size, name in names.items() if not size.is_symbol]
    for symbol, bounds in program.range_constraints.items():
        found += [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower > 2) + [f"{symbol} <= {bounds.upper}"]
    named = (re.sub(r"\w+", lambda word: symbols.get(word[0], word[0]), text) for text in found)
    named = (re.sub(r"^\(?(\d+)\*(\w+)\)? != \1$", r"\2 != 1", text) for text in named)
    # Tracing assumes everywhere that sizes are not 0 or 1, to pick strides; results do not depend on that.
    kept = (text for text in named if not re.search(r"(!= [01]|> [01]|>= [012])\b(?! [*+/%-])", text) or "%" in text)
    return tuple(dict.fromkeys(text for text in kept if _is_testable(text, sizes)))


def _is_testable(condition: str, sizes: Mapping[str, int]) -> bool:
    try:
        return condition != "True" and conditions.holds(condition, sizes)
    except (ValueError, SyntaxError):
        return False
