"""Recurrent layers that the exporter unrolls or cannot write: the plain RNN, and the LSTM with a projection."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.onnx.operators.building import node
from fxq.onnx.operators.table import corrects

# One direction of one layer: from its steps, states, parameters and direction to its steps and last states.
_Direction = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor], bool], tuple[Tensor, ...]]


def _stacked(
    run: _Direction,
    steps: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    directions, count = 1 + bidirectional, states[0].shape[0]
    each = len(parameters) // count
    steps = steps.transpose(0, 1) if batch_first else steps
    last_states = []
    for first in range(0, count, directions):
        results = [
            run(steps, [state[cell] for state in states], parameters[cell * each : (cell + 1) * each], cell > first)
            for cell in range(first, first + directions)
        ]
        steps = torch.cat([result[0] for result in results], -1)
        last_states += [result[1:] for result in results]
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.stack, zip(*last_states, strict=True))


def _recurrent_node(
    type: str, steps: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor], backward: bool, **attrs: Any
) -> tuple[Tensor, ...]:
    """`weights` are those for the input and the state, then their biases, if any."""
    batch, width = states[0].shape
    bias = torch.cat(list(weights[2:])).unsqueeze(0) if weights[2:] else None
    inputs: list[Any] = [steps, weights[0].unsqueeze(0), weights[1].unsqueeze(0), bias, None]
    outputs, *last = torch.onnx.ops.symbolic_multi_out(
        type,
        [*inputs, *(state.unsqueeze(0) for state in states)],
        {"hidden_size": width, "direction": "reverse" if backward else "forward", **attrs},
        dtypes=[steps.dtype] * (1 + len(states)),
        shapes=[(steps.shape[0], 1, batch, width), *[(1, batch, width)] * len(states)],
    )
    return outputs.squeeze(1), *(state.squeeze(0) for state in last)


@corrects("rnn_tanh.input rnn_relu.input", passes_operator=True)
def _rnn(operator: Any, steps: Tensor, state: Tensor, parameters: Sequence[Tensor], *settings: Any) -> Any:
    activation = "Tanh" if operator is torch.ops.aten.rnn_tanh.input else "Relu"

    def run(steps: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], backward: bool) -> tuple[Tensor, ...]:
        return _recurrent_node("RNN", steps, weights, states, backward, activations=[activation])

    return _stacked(run, steps, [state], parameters, *settings[-2:])


@corrects("lstm.input")
def _lstm(steps: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor], *settings: Any) -> Any:
    is_projected = states[0].shape[2] != states[1].shape[2]
    return _stacked(_projected_lstm, steps, states, parameters, *settings[-2:]) if is_projected else None


def _projected_lstm(
    steps: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor], backward: bool
) -> tuple[Tensor, ...]:
    """ONNX has no projection. Its LSTM carries the state from before it, and reads that through both matrices.

    The initial state is projected already, so it enters as further features of the first step.
    """
    # Sum keeps ONNX Runtime from taking a product with dequantized weights for one of its integer kernels.
    *weights, projection = (node("Sum", [tensor], tensor) if tensor.dim() == 2 else tensor for tensor in parameters)
    from_input, from_state, *biases = map(_in_onnx_gate_order, weights)
    hidden, cell = states
    is_first = torch.arange(steps.shape[0]) == (steps.shape[0] - 1 if backward else 0)
    outputs, last_hidden, last_cell = _recurrent_node(
        "LSTM",
        torch.cat([steps, is_first.reshape(-1, 1, 1).to(hidden.dtype) * hidden], -1),
        [torch.cat([from_input, from_state], 1), from_state @ projection, *biases],
        [torch.zeros_like(cell), cell],
        backward,
    )
    return outputs @ projection.t(), last_hidden @ projection.t(), last_cell


def _in_onnx_gate_order(weight: Tensor) -> Tensor:
    width = weight.shape[0] // 4
    entry, forget, candidate, output = (weight.narrow(0, gate * width, width) for gate in range(4))
    return torch.cat([entry, output, forget, candidate])
