"""The recurrence of state-space models and of linear attention, as one operator that takes any length."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fxq.ir.operators import CUSTOM, CustomOperator

_SPAN = 32  # so many steps' states are in memory at once, on the way backward


def _steps(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """At each step the `state` decays, takes in the product of key and value, and answers the query.

    Args:
        state: [batch, heads, key width, value width].
        query: [batch, length, heads, key width], as is `key`.
        value: [batch, length, heads, value width].
        decay: for each step along axis 1, factors that broadcast against the state.
        beta: [batch, length, heads], for the delta rule (Yang et al., "Gated Delta Networks", 2024). The state then
            moves by this share from what it holds for the key towards the value.

    Returns:
        The answers, shaped like `value`, and the last state.
    """
    answers = []
    for step in range(value.shape[1]):
        state, written = state * decay[:, step], value[:, step, :, None]
        if beta is not None:
            written = (written - key[:, step, :, None] @ state) * beta[:, step, :, None, None]
        state = torch.addcmul(state, key[:, step, :, :, None], written)
        answers.append((query[:, step, :, None] @ state).squeeze(2))
    return torch.stack(answers, 1), state.contiguous()


def _keep_operands(ctx: Any, inputs: tuple[Tensor | None, ...], output: object) -> None:
    ctx.save_for_backward(*inputs)


@torch.enable_grad()
def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    operands = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors if tensor is not None]
    (state, *sequences), answers = operands, []
    for span in zip(*(sequence.split(_SPAN, 1) for sequence in sequences), strict=True):
        answer, state = checkpoint(_steps, state, *span, use_reentrant=False, preserve_rng_state=False)
        answers.append(answer)
    found = torch.autograd.grad([torch.cat(answers, 1), state], operands, gradients)
    return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))


_definition = torch.library.custom_op("fxq::linear_attention", _steps, mutates_args=())
_definition.register_fake(
    lambda state, query, key, value, *_: (value.new_empty(value.shape), state.new_empty(state.shape))
)
_definition.register_autograd(_backward, setup_context=_keep_operands)
linear_attention = torch.ops.fxq.linear_attention.default
CUSTOM[linear_attention] = CustomOperator("float", None)
