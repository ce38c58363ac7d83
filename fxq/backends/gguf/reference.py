"""What llama.cpp computes from a file, in PyTorch. It goes by the file alone, and holds few weights at a time."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.extras import require
from fxq.backends.gguf.architectures import ARCHITECTURES, gemma_query_divisor, plain_frequencies, yarn_gain
from fxq.execution.artifacts import Session

_ROWS_AT_ONCE = 4096
_YARN_TURNS = 32, 1  # within the original context. Frequencies between these two are scaled in part


class ReferenceSession(Session):
    """Unlike llama.cpp, it does not round the inputs of layers."""

    title, has_real_speed = "fxq's stand-in for llama.cpp", False

    def __init__(self, path: Path) -> None:
        self._gguf = require("gguf", "gguf")
        reader = self._gguf.GGUFReader(path)
        name = reader.fields["general.architecture"].contents()
        self._architecture = {known.name: known for known in ARCHITECTURES.values()}[name]
        fields = (field for key, field in reader.fields.items() if key.startswith(f"{name}."))
        self._settings: dict[str, Any] = {field.name.partition(".")[2]: field.contents() for field in fields}
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        states = self._read("token_embd.weight", inputs[0][0].numpy())
        states *= math.sqrt(states.shape[1]) if self._architecture.is_gemma else 1
        for index in range(self._settings["block_count"]):
            block = f"blk.{index}"
            attended = self._attention(index, self._norm(f"{block}.attn_norm", states))
            states = states + self._norm(f"{block}.post_attention_norm", attended)
            mixed = self._feed_forward(block, self._norm(f"{block}.ffn_norm", states))
            states = states + self._norm(f"{block}.post_ffw_norm", mixed)
        logits = self._linear("output" if self._has("output") else "token_embd", self._norm("output_norm", states))
        cap = self._settings.get("final_logit_softcapping")
        return [(cap * (logits / cap).tanh() if cap else logits)[None]]

    def _attention(self, index: int, states: Tensor) -> Tensor:
        settings, block = self._settings, f"blk.{index}"
        heads, groups, width = (settings[f"attention.{key}"] for key in ("head_count", "head_count_kv", "key_length"))
        parts = ["qkv"] if self._has(f"{block}.attn_qkv") else ["q", "k", "v"]
        joined = torch.cat([self._linear(f"{block}.attn_{part}", states) for part in parts], 1)
        query, key, value = joined.unflatten(1, (-1, width)).transpose(0, 1).split([heads, groups, groups])
        is_sliding = bool((index + 1) % settings.get("attention.sliding_window_pattern", 1))
        query = self._turned(self._norm(f"{block}.attn_q_norm", query), is_sliding=is_sliding)
        key = self._turned(self._norm(f"{block}.attn_k_norm", key), is_sliding=is_sliding)
        mask = torch.ones(len(states), len(states), dtype=torch.bool).tril()
        mask = mask.triu(1 - settings["attention.sliding_window"]) if is_sliding else mask
        if self._architecture.is_gemma:
            width = gemma_query_divisor(settings["block_count"], states.shape[1] // heads, width)
        attended = F.scaled_dot_product_attention(query, key, value, mask, scale=width**-0.5, enable_gqa=True)
        return self._linear(f"{block}.attn_output", attended.transpose(0, 1).flatten(1))

    def _turned(self, heads: Tensor, *, is_sliding: bool) -> Tensor:
        """By their positions."""
        width, length = self._settings["rope.dimension_count"], heads.shape[1]
        base = self._settings["rope.freq_base_swa" if is_sliding else "rope.freq_base"]
        frequencies, gain = plain_frequencies(base, width), 1.0
        if not is_sliding:
            frequencies, gain = self._scaled(frequencies, length)
        turns = gain * (1j * torch.arange(length)[:, None] * frequencies).exp()
        shape, axis = ((-1, 2), -1) if self._architecture.turns_neighbours else ((2, -1), -2)
        turned = torch.complex(*heads[..., :width].unflatten(-1, shape).unbind(axis)) * turns
        return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2), heads[..., width:]], -1)

    def _scaled(self, frequencies: Tensor, length: int) -> tuple[Tensor, float]:
        """The frequencies for a text of that length, and the gain of queries and keys."""
        kind, factor, gain, original = (
            self._settings.get(f"rope.scaling.{key}", 1)
            for key in ("type", "factor", "attn_factor", "original_context_length")
        )
        if kind == "yarn":
            decay = math.log(self._settings["rope.freq_base"]) / len(frequencies)
            fast, slow = (math.log(original / (2 * math.pi * turns)) / decay for turns in _YARN_TURNS)
            first, last = max(0, math.floor(fast)), min(2 * len(frequencies) - 1, math.ceil(slow))
            share = ((torch.arange(len(frequencies)) - first) / max(last - first, 1e-3)).clamp(0, 1)
            return frequencies.lerp(frequencies / factor, share), gain * yarn_gain(factor)
        name = f"rope_factors_{'long' if length > original else 'short'}" if kind == "longrope" else "rope_freqs"
        return frequencies / (self._read(f"{name}.weight") if self._has(name) else factor), gain

    def _feed_forward(self, block: str, states: Tensor) -> Tensor:
        parts = (name for name in (f"{block}.ffn_gate", f"{block}.ffn_up") if self._has(name))
        gate, up = torch.cat([self._linear(name, states) for name in parts], 1).chunk(2, 1)
        gate = F.gelu(gate, approximate="tanh") if self._architecture.is_gemma else F.silu(gate)
        return self._linear(f"{block}.ffn_down", gate * up)

    def _linear(self, name: str, states: Tensor) -> Tensor:
        starts = range(0, len(self._tensors[f"{name}.weight"].data), _ROWS_AT_ONCE)
        rows = (self._read(f"{name}.weight", slice(start, start + _ROWS_AT_ONCE)) for start in starts)
        product = torch.cat([states @ part.T for part in rows], 1)
        return product + self._read(f"{name}.bias") if f"{name}.bias" in self._tensors else product

    def _norm(self, name: str, states: Tensor) -> Tensor:
        """If the file has that one."""
        if not self._has(name):
            return states
        epsilon = self._settings["attention.layer_norm_rms_epsilon"]
        return F.rms_norm(states, states.shape[-1:], self._read(f"{name}.weight"), epsilon)

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors

    def _read(self, name: str, rows: Any = ...) -> Tensor:
        tensor = self._tensors[name]
        return torch.tensor(self._gguf.dequantize(tensor.data[rows], tensor.tensor_type))
