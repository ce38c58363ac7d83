"""The architectures that llama.cpp computes as transformers does, and how a file spells their settings and tensors."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.errors import FxqError

_SHORTEST_CONTEXT = 1024  # that is worth a file
_GEMMA_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp's code for it does.

    Attributes:
        name: in GGUF.
        fixed: the settings of transformers that it does not read, with the values that it behaves as if they had.
        ropes: the types of rotary positions that it has.
        turns_neighbours: whether positions turn neighbouring channels of a head, rather than its two halves.
        has_free_head_width: whether the heads together may be wider or narrower than the model.
        has_partial_rope: whether positions may turn only some channels of a head.
        is_gemma: its norms add 1 to their weights, it scales embeddings, and its layers take turns with a window.
    """

    name: str
    fixed: Mapping[str, Collection[Any]]
    ropes: Collection[str]
    turns_neighbours: bool = False
    has_free_head_width: bool = True
    has_partial_rope: bool = False
    is_gemma: bool = False


_SILU = {"hidden_act": ("silu", "swish")}
_NO_BIAS = {"attention_bias": (False,)}
_GEMMA_FIXED = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
    "attn_logit_softcapping": (None,),
    "use_bidirectional_attention": (False, None),
}
_LLAMA = Architecture("llama", _SILU, ("default", "linear", "yarn", "llama3", "longrope"), turns_neighbours=True)
_GEMMA = Architecture("gemma3", {**_GEMMA_FIXED, **_NO_BIAS}, ("default", "linear"), is_gemma=True)

# By the `model_type` of transformers.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", _SILU, ("default", "linear", "yarn"), has_free_head_width=False),
    "qwen3": Architecture("qwen3", {**_SILU, **_NO_BIAS}, ("default", "linear", "yarn")),
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": Architecture("phi3", _SILU, ("default", "longrope"), has_free_head_width=False, has_partial_rope=True),
}


class Decoder:
    """A model's configuration, in llama.cpp's terms.

    Attributes:
        settings: the file's metadata on the architecture.
        rope_factors: tensors that the model lacks, by their names. They divide the rotary frequencies.

    Raises:
        FxqError: if llama.cpp would compute the model otherwise.
    """

    def __init__(self, model: Any) -> None:
        self._title, kind = type(model).__name__, model.config.model_type
        if kind not in ARCHITECTURES:
            raise FxqError(
                f"The target 'llama.cpp' does not take {self._title}, whose architecture is {kind!r}. It "
                f"takes {', '.join(ARCHITECTURES)}. Choose another target, such as 'vllm'."
            )
        self.architecture = ARCHITECTURES[kind]
        self._config = config = model.config.get_text_config()
        self._head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._check_fixed()
        self.rope_factors: dict[str, Tensor] = {}
        settings = {
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self._head_width,
            "attention.value_length": self._head_width,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            **self._rope_settings(),
            **(self._gemma_settings() if self.architecture.is_gemma else self._within_window()),
        }
        self.settings = {f"{self.architecture.name}.{key}": value for key, value in settings.items()}

    def row_order(self, name: str, rows: int) -> Tensor:
        """For the tensor of that name in the file, the model's row that each of its rows is."""
        order = torch.arange(rows)
        if self.architecture.turns_neighbours and name.split(".")[-2] in ("attn_q", "attn_k"):
            return order.view(-1, 2, self._head_width // 2).mT.flatten()
        return order

    def vector(self, name: str, values: Tensor) -> Tensor:
        """A bias or a norm's weight, as the file holds it."""
        values = values.float()[self.row_order(name, len(values))]
        if not self.architecture.is_gemma:
            return values
        if name.endswith("attn_q_norm.weight"):  # llama.cpp has no setting for the scale of queries
            config = self._config
            sizes = config.num_hidden_layers, config.hidden_size // config.num_attention_heads, self._head_width
            return (values + 1) * math.sqrt(gemma_query_divisor(*sizes) / config.query_pre_attn_scalar)
        return values + 1

    def _check_fixed(self) -> None:
        config = self._config
        for setting, values in self.architecture.fixed.items():
            if (value := getattr(config, setting, None)) not in values:
                self._refuse(f"{setting}={value!r}")
        is_even_split = self._head_width * config.num_attention_heads == config.hidden_size
        if not (is_even_split or self.architecture.has_free_head_width):
            self._refuse(f"head_dim={self._head_width}")
        if not getattr(config, "is_causal", True):
            self._refuse("is_causal=False")

    def _rope_settings(self) -> dict[str, Any]:
        config = self._config
        rope = config.rope_parameters
        if self.architecture.is_gemma:
            rope = rope["full_attention" if "full_attention" in config.layer_types else "sliding_attention"]
        kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
        if kind not in self.architecture.ropes:
            self._refuse(f"rope_type={kind!r}")
        if share != 1 and not self.architecture.has_partial_rope:
            self._refuse(f"partial_rotary_factor={share}")
        width, base = int(self._head_width * share), float(rope["rope_theta"])
        settings: dict[str, Any] = {"dimension_count": width, "freq_base": base}
        if kind == "linear":
            settings |= {"scaling.type": kind, "scaling.factor": float(rope["factor"])}
        elif kind != "default":
            frequencies, gain = require("transformers.modeling_rope_utils", "gguf").ROPE_INIT_FUNCTIONS[kind](config)
            if kind == "llama3":
                self.rope_factors["rope_freqs.weight"] = plain_frequencies(base, width) / frequencies
            else:
                settings |= self._yarn(rope, gain) if kind == "yarn" else self._longrope(rope, gain)
                settings["scaling.original_context_length"] = rope["original_max_position_embeddings"]
        return {f"rope.{key}": value for key, value in settings.items()}

    def _yarn(self, rope: Mapping[str, Any], gain: float) -> dict[str, Any]:
        for setting, usual in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True)):
            if rope.get(setting) not in (None, usual):
                self._refuse(f"{setting}={rope[setting]}")
        factor = float(
            rope["factor"] or self._config.max_position_embeddings / rope["original_max_position_embeddings"]
        )
        return {"scaling.type": "yarn", "scaling.factor": factor, "scaling.attn_factor": gain / yarn_gain(factor)}

    def _longrope(self, rope: Mapping[str, Any], gain: float) -> dict[str, Any]:
        for length in ("long", "short"):
            self.rope_factors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"]).float()
        return {"scaling.type": "longrope", "scaling.attn_factor": float(gain)}

    def _within_window(self) -> dict[str, Any]:
        """llama.cpp attends to the whole context, which is the same for as long as that fits the model's window."""
        config = self._config
        window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
        is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if not (window and is_used and window < config.max_position_embeddings):
            return {}
        if window < _SHORTEST_CONTEXT:
            self._refuse(f"sliding_window={window}")
        return {"context_length": window}

    def _gemma_settings(self) -> dict[str, Any]:
        config, cap = self._config, self._config.final_logit_softcapping
        settings = {"final_logit_softcapping": float(cap)} if cap else {}
        is_full = [kind == "full_attention" for kind in config.layer_types]
        if all(is_full) or not any(is_full):  # llama.cpp fails where every layer has a window
            return settings | self._within_window()
        period, rope = is_full.index(True) + 1, config.rope_parameters["sliding_attention"]
        if is_full != [not (index + 1) % period for index in range(len(is_full))]:
            self._refuse("layer_types that do not repeat evenly")
        if rope["rope_type"] != "default":
            self._refuse(f"rope_type={rope['rope_type']!r} in its sliding layers")
        return settings | {
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": period,
            "rope.freq_base_swa": float(rope["rope_theta"]),
        }

    def _refuse(self, setting: str) -> NoReturn:
        raise FxqError(
            f"{self._title} has {setting}, which llama.cpp would compute otherwise. Choose another target, such as "
            "'vllm'."
        )


def plain_frequencies(base: float, width: int) -> Tensor:
    return base ** -(torch.arange(0, width, 2) / width)


def yarn_gain(factor: float) -> float:
    """What llama.cpp multiplies queries and keys by, unasked."""
    return 1 + 0.1 * math.log(factor)


def gemma_query_divisor(layers: int, width_for_a_head: int, head_width: int) -> int:
    """llama.cpp divides queries by the root of this. It knows the largest Gemma by its number of layers."""
    return width_for_a_head if layers == _GEMMA_27B_LAYERS else head_width
