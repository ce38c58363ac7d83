"""Running a folder in ONNX Runtime a token at a time, as a program that generates does."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fxq.generative.caches import PAST
from fxq.onnx.sessions import OptimizingSession

DECODER, ENCODER, SECOND_HALF = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"


def generates(folder: Path) -> bool:
    return (folder / "generation_config.json").exists()


class Stepper:
    def __init__(self, folder: Path) -> None:
        has_encoder = (folder / ENCODER).exists()
        self._encoder = OptimizingSession(folder / ENCODER) if has_encoder else None
        self._decoder = OptimizingSession(folder / (SECOND_HALF if has_encoder else DECODER))

    def logits(self, arguments: Mapping[str, Tensor], prompt: int) -> Iterator[Tensor]:
        """For one sample of the whole model's `arguments`: after so many tokens, and then after each further one."""
        ids, given = arguments["decoder_input_ids" if self._encoder else "input_ids"].long(), dict[str, Tensor]()
        if self._encoder:
            source = {name: own.float() if own.is_floating_point() else own.long() for name, own in arguments.items()}
            source.setdefault("attention_mask", torch.ones_like(source.get("input_ids", ids)))
            [states] = self._encoder([source[name] for name in self._encoder.inputs])
            given = {"encoder_hidden_states": states, "encoder_attention_mask": source["attention_mask"]}
        for name, shape in self._decoder.inputs.items():
            given |= {name: torch.zeros(1, shape[1], 0, shape[3])} if name.startswith(PAST) else {}
        for start, stop in zip([0, *range(prompt, ids.shape[1])], range(prompt, ids.shape[1] + 1), strict=True):
            given |= {"input_ids": ids[:, start:stop], "position_ids": torch.arange(start, stop)[None]}
            given |= {
                "attention_mask": torch.ones(1, stop, dtype=torch.int64),
                "use_cache_branch": torch.tensor([start > 0]),
            }
            logits, *present = self._decoder([given[name] for name in self._decoder.inputs])
            # Other outputs may follow the cache.
            given |= zip((name for name in self._decoder.inputs if name.startswith(PAST)), present, strict=False)
            yield logits[0, -1]
