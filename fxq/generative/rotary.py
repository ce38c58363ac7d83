"""Finding rotary positions (Su et al., "RoFormer", 2021): pairs of channels turned by their position."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxq.generative.trials import sources_of, value_for
from fxq.ir.views import Operation, Variable

_MOVING = ("cat", "flatten", "mul", "neg", "reshape", "slice", "split", "split_with_sizes", "stack", "add", "chunk")


class Rotation(NamedTuple):
    """The leading channels turn at `rates`, each with the one half as many further or, `interleaved`, with the next."""

    source: Variable
    rates: Variable
    amplitude: float
    interleaved: bool


def rotation_of(result: Variable, context: int) -> Rotation | None:
    """Models spell it in many ways. So this finds where it starts, and then tries what the steps between compute."""
    steps, sources, angles = _steps_before(result)
    cosines = [op for angle in angles for op in angle.upstream() if op.type == "cos"]
    if len(sources) != 1 or not cosines or any(sources_of(angle) != {"position_ids"} for angle in angles):
        return None
    [source], constants = (
        sources,
        {
            variable
            for op in cosines[0].upstream()
            for variable in op.inputs
            if variable.is_parameter and variable.dtype.is_floating_point
        },
    )
    if len(constants) != 1 or source.shape != result.shape:
        return None
    [rates], length = constants, source.shape[2]
    positions = torch.linspace(0, context - 1, length).long()
    values = {angle: value_for(angle, 0, length, {"position_ids": positions[None]}) for angle in angles}
    values[source] = torch.randn(source.shape, generator=torch.Generator().manual_seed(0))

    def read(variable: Variable) -> Any:
        return values.get(variable, variable.value) if variable.is_tensor else variable._example

    for op in steps:
        args, kwargs = op._call(read)
        values.update(op._results(op._operator(*args, **kwargs)))
    amplitude = float(values[result][0, 0, 0, 0] / values[source][0, 0, 0, 0])  # nothing has turned at position 0
    for interleaved in (False, True):
        expected = _turned(values[source], positions[:, None] * rates.value.flatten(), amplitude, interleaved)
        if expected is not None and torch.allclose(values[result], expected, atol=1e-3):
            return Rotation(source, rates, round(amplitude, 6), interleaved)
    return None


def _steps_before(result: Variable) -> tuple[list[Operation], set[Variable], set[Variable]]:
    """Back from `result` to the values that come from layers, and those that come from positions."""
    steps, sources, angles, waiting = set[Operation](), set[Variable](), set[Variable](), [result]
    while waiting:
        if not (variable := waiting.pop()).is_tensor or variable.is_constant:
            continue
        if "weights" not in sources_of(variable):
            angles.add(variable)
        elif (op := variable.producer) and op.type in _MOVING:
            waiting += op.inputs * (op not in steps)
            steps.add(op)
        else:
            sources.add(variable)
    return sorted(steps), sources, angles


def _turned(values: Tensor, angles: Tensor, amplitude: float, interleaved: bool) -> Tensor | None:
    if (count := 2 * angles.shape[1]) > values.shape[-1]:
        return None
    leading = values[..., :count]
    first, second = (leading[..., ::2], leading[..., 1::2]) if interleaved else leading.chunk(2, -1)
    pair = first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()
    turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return torch.cat([turned * amplitude, values[..., count:]], -1)
