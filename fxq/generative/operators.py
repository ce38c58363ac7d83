"""What a graph with a cache holds beyond PyTorch's operators, and how ONNX Runtime spells each.

Such a graph is only exported, so these compute nothing: they give zeros of the right shape. The spellings keep to
operators that the exporter has no need to trace again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.ir.operators import CUSTOM, CustomOperator
from fxq.onnx.markers import marker_node

_aten = torch.ops.aten
SPELLINGS: dict[Any, Callable[..., Any]] = {}


def _operator(spelling: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        tags = (torch.Tag.nondeterministic_seeded,)  # so that nothing takes the zeros for a constant, and folds them
        torch.library.custom_op(f"fxq::{function.__name__}", function, mutates_args=(), tags=tags).register_fake(
            function
        )
        overload = getattr(torch.ops.fxq, function.__name__).default
        CUSTOM[overload] = CustomOperator("float", None)
        SPELLINGS[overload] = spelling
        return overload

    return define


@_operator(lambda values, index, shape: marker_node([] if values is None else [values], index, shape))
def marked(values: Tensor | None, index: int, shape: Sequence[int]) -> Tensor:
    """Stands for the marker with this index, of the quantized graph."""
    return torch.zeros(tuple(shape), device="cpu")


def _rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    attrs: dict[str, Any] = {"axis": -1, "epsilon": epsilon}
    return torch.onnx.ops.symbolic(
        f"{STANDARD_DOMAIN}::SimplifiedLayerNormalization",
        [values, weight],
        attrs,
        dtype=values.dtype,
        shape=values.shape,
        version=1,
    )


# ONNX Runtime keeps one operator in ONNX's own domain, where ONNX does not know it. It moves there last.
STANDARD_DOMAIN = "fxq.standard"


@_operator(_rms_norm)
def fused_rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.zeros_like(values)


def _padding_last(tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    length = tokens.shape[1]
    steps = torch.arange(length)
    columns = (steps + (mask.shape[1] - length)).expand(tokens.shape)
    is_real = mask.gather(1, columns)
    order = (steps - is_real * length).sort(1).indices
    last_slot = _aten._to_copy(mask.sum(1) - is_real.sum(1) + (length - 1), dtype=torch.int32)
    return order, mask.scatter(1, columns, is_real.gather(1, order)), last_slot


@_operator(_padding_last)
def padding_last(tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The order that puts the padding among new `tokens` last, the mask in that order, and each row's last slot.

    In the cache, new tokens follow the real ones of the past. So they overwrite the padding of the step before.
    """
    return torch.zeros_like(tokens), torch.zeros_like(mask), tokens.new_zeros(tokens.shape[0], dtype=torch.int32)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, past_key: Tensor, past_value: Tensor, mask: Tensor, last_slot: Tensor,
    cos: Tensor | None, sin: Tensor | None, scale: float, cap: float, window: int, interleaved: bool,
) -> Sequence[Tensor]:  # fmt: skip
    heads, width = past_key.shape[1], past_key.shape[3]
    total = torch.scalar_tensor(mask.shape[1], dtype=torch.int32)
    attrs: dict[str, Any] = {
        "num_heads": int(query.shape[2] // width),
        "kv_num_heads": int(heads),
        "scale": scale,
        "softcap": cap,
    }
    attrs |= {"local_window_size": window, "do_rotary": int(cos is not None), "rotary_interleaved": int(interleaved)}
    inputs = [query, key, value, past_key, past_value, last_slot, total, *([] if cos is None else [cos, sin])]
    present = (past_key.shape[0], heads, mask.shape[1], width)
    return torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        inputs,
        attrs,
        dtypes=[query.dtype] * 3,
        shapes=[query.shape, present, present],
        version=1,
    )


@_operator(_attention)
def cached_attention(
    query: Tensor, key: Tensor, value: Tensor, past_key: Tensor, past_value: Tensor, mask: Tensor, last_slot: Tensor,
    cos: Tensor | None, sin: Tensor | None, scale: float, cap: float, window: int, interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Causal, on [batch, length, heads * width]. It gives the present keys and values too. No window is -1."""
    shape = (*past_key.shape[:2], mask.shape[1], past_key.shape[3])
    return torch.zeros_like(query), past_key.new_zeros(shape), past_key.new_zeros(shape)


def _angles(rates: Tensor, positions: int, amplitude: float) -> tuple[Tensor, Tensor]:
    # From a node that the exporter does not fold, or the file would hold both tables.
    ends = [torch.scalar_tensor(end, dtype=torch.float32) for end in (0, positions, 1)]
    steps = torch.onnx.ops.symbolic(
        f"{STANDARD_DOMAIN}::Range", ends, dtype=torch.float32, shape=[positions], version=1
    )
    angles = steps.unsqueeze(1) * rates.reshape(-1)
    return angles.cos() * amplitude, angles.sin() * amplitude


@_operator(_angles)
def rotary_tables(rates: Tensor, positions: int, amplitude: float) -> tuple[Tensor, Tensor]:
    """The cosines and sines, for each position and rate."""
    return rates.new_zeros(positions, rates.numel()), rates.new_zeros(positions, rates.numel())
