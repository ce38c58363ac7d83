"""A folder as `from_pretrained` loads it, which shows what it computes but not how fast vLLM would."""

import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.extras import require
from fxq.backends.compressed_tensors.writer import EXPERTS
from fxq.errors import FxqError, some
from fxq.execution.artifacts import Session

_BFLOAT16_DB = 25.0  # what that type leaves of a language model's logits


class TransformersSession(Session):
    title, has_real_speed = "transformers", False

    def __init__(self, folder: Path) -> None:
        transformers, library = require("transformers", "vllm"), require("compressed_tensors", "vllm")
        config = json.loads((folder / "config.json").read_bytes())
        if not (groups := config.get("quantization_config", {}).get("config_groups")):
            raise FxqError(f"{folder} holds no compressed-tensors checkpoint. Write one with `export`.")
        # FP4 runs only in bfloat16. Experts are unpacked as they load, and would take too much memory in float32.
        keeps_type = any("fp4" in group["format"] or EXPERTS in group["targets"] for group in groups.values())
        settings: dict[str, Any] = {"dtype": "auto" if keeps_type else torch.float32, "output_loading_info": True}
        if config.get("attn_logit_softcapping"):  # which the fused attention drops
            settings["attn_implementation"] = "eager"
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bars have no switch
            self._model, found = getattr(transformers, config["architectures"][0]).from_pretrained(folder, **settings)
        if missing := sorted(found["missing_keys"]):
            raise FxqError(f"transformers does not find {some(missing)} in the checkpoint. Choose another target.")
        if self._model.dtype != torch.float32:
            self.exact_db = _BFLOAT16_DB
        self._model.hf_quantizer.compressor.remove_decompression_hook(self._model)
        for module in self._model.modules():
            if hasattr(module, "quantization_scheme"):
                _unpack_for_each_call(module, library)

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self._model(*inputs, use_cache=False).logits]


def _unpack_for_each_call(module: nn.Module, library: Any) -> None:
    """By itself the library would unpack all layers at once, which a large model has no room for."""
    stored = library.utils.get_direct_state_dict(module)
    module.register_forward_pre_hook(lambda *_: library.compressors.decompress_module(module))
    module.register_forward_hook(lambda *_: library.utils.replace_direct_state_dict(module, stored))
