"""Capturing the recurrences of transformers' state-space models and hybrids as one operator.

transformers writes them as Python loops over steps or chunks, which a trace would unroll at the example's length. Its
models share four such functions, each of which stands in for a published GPU kernel and takes that kernel's arguments.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fxq._support.threads import exclusively
from fxq.ir.linear_attention import linear_attention

Recurrence = Callable[..., tuple[Tensor, Tensor]]  # called like `linear_attention`

_PACKING = ("cu_seqlens", "seq_idx")  # these arguments tell of several sequences in one row, which the operator lacks


@contextmanager
def whole_recurrences(model: nn.Module, recur: Recurrence = linear_attention) -> Iterator[None]:
    """Inside, and in this thread, the model's recurrences call `recur`."""
    homes = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    with exclusively(), ExitStack() as stack:
        for names in (vars(sys.modules[home]) for home in homes if home.startswith("transformers.models.")):
            for name in names.keys() & _SPELLINGS.keys():
                stack.callback(names.__setitem__, name, names[name])
                names[name] = _diverted(names[name], _SPELLINGS[name], recur)
        yield


def _diverted(original: Callable[..., Any], spelling: Callable[..., Any], recur: Recurrence) -> Callable[..., Any]:
    thread = threading.get_ident()

    def function(*args: Any, **kwargs: Any) -> Any:
        is_served = threading.get_ident() == thread and all(kwargs.get(name) is None for name in _PACKING)
        return spelling(recur, *args, **kwargs) if is_served else original(*args, **kwargs)

    return function


def _delta_rule(
    recur: Recurrence, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`g` is the logarithm of the decay, for each head or for each channel of the keys."""
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = g.float().exp()[..., None] if g.dim() == 4 else g.float().exp()[..., None, None]
    answers, state = _run(recur, initial_state, query * query.shape[3] ** -0.5, key, value, decay, beta.float())
    return answers.to(value.dtype), state if output_final_state else None


def _scan_by_heads(
    recur: Recurrence, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *, D: Tensor | None = None,
    dt_bias: Tensor | None = None, initial_states: Tensor | None = None, dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")), return_final_states: bool = False, **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-2's (Dao and Gu, 2024), on [batch, length, heads, width]. Its state has the keys' axis last."""
    steps = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    first = None if initial_states is None else initial_states.transpose(2, 3)
    answers, state = _run(recur, first, C, B, hidden_states * steps[..., None], (steps * A).exp()[..., None, None])
    answers = answers if D is None else answers + hidden_states * D[:, None]
    return (answers, state.transpose(2, 3)) if return_final_states else answers


def _scan_by_channels(
    recur: Recurrence, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False, **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba's (Gu and Dao, 2023), on [batch, channels, length]: one head, with a decay for each element."""
    inputs, dt, keys, queries = (x.transpose(1, 2).unsqueeze(2) for x in (hidden_states, dt, B, C))
    steps = _time_steps(dt, delta_bias, delta_softplus)
    answers, state = _run(recur, None, queries, keys, inputs * steps, (steps.unsqueeze(3) * A.transpose(0, 1)).exp())
    answers = (answers if D is None else answers + inputs * D).squeeze(2).transpose(1, 2)
    answers = answers if z is None else answers * F.silu(z)
    return (answers, state.squeeze(1).transpose(1, 2)) if return_last_state else answers


def _time_steps(raw: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    steps = raw if bias is None else raw + bias.to(raw.dtype)
    return (F.softplus(steps) if has_softplus else steps).float()


def _run(
    recur: Recurrence, state: Tensor | None, query: Tensor, key: Tensor, value: Tensor, decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """In float32. Neighbouring heads may share their query and key."""
    batch, _, heads, width = value.shape
    if (group := heads // key.shape[2]) > 1:
        query, key = (x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (query, key))
    state = decay.new_zeros(batch, heads, key.shape[3], width) if state is None else state.float()
    return recur(state, query.float(), key.float(), value.float(), decay, beta)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _scan_by_heads,
    "mamba_selective_scan": _scan_by_channels,
}
