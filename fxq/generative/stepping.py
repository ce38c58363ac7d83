"""Running a folder in ONNX Runtime a token at a time, as a program that generates does."""

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fxq.execution.artifacts import Session
from fxq.generative.caches import PAST
from fxq.onnx.sessions import OptimizingSession

DECODER, ENCODER, SECOND_HALF = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"


def generates(folder: Path) -> bool:
    return (folder / "generation_config.json").exists()


def prompt_length(tokens: int) -> int:
    return max(1, tokens // 2)


class Stepper(Session):
    title, exact_db, has_real_speed = "ONNX Runtime, a token at a time", 48.0, False

    def __init__(self, folder: Path) -> None:
        has_encoder = (folder / ENCODER).exists()
        self._encoder = OptimizingSession(folder / ENCODER) if has_encoder else None
        self._decoder = OptimizingSession(folder / (SECOND_HALF if has_encoder else DECODER))
        self._seconds: list[float] = []

    @property
    def tokens_per_second(self) -> float | None:  # type: ignore[override]
        return 1 / statistics.median(self._seconds) if self._seconds else None

    def stepped(self, arguments: Mapping[str, Tensor]) -> Tensor:
        """The logits of one sample, from the end of its prompt."""
        prompt = prompt_length(arguments["decoder_input_ids" if self._encoder else "input_ids"].shape[1])
        rows, stamps = zip(*((row, time.perf_counter()) for row in self.logits(arguments, prompt)), strict=True)
        self._seconds += [later - earlier for earlier, later in itertools.pairwise(stamps)]
        return torch.stack(rows)[None]

    def logits(self, arguments: Mapping[str, Tensor], prompt: int) -> Iterator[Tensor]:
        """For one sample of the whole model's `arguments`: after so many tokens, and then after each further one."""
        ids, given = arguments["decoder_input_ids" if self._encoder else "input_ids"].long(), dict[str, Tensor]()
        if self._encoder:
            source = {name: x.float() if x.is_floating_point() else x.long() for name, x in arguments.items()}
            source.setdefault("attention_mask", torch.ones_like(source.get("input_ids", ids)))
            [states] = self._encoder([source[name] for name in self._encoder.inputs])
            given = {"encoder_hidden_states": states, "encoder_attention_mask": source["attention_mask"]}
        for name, shape in self._decoder.inputs.items():
            if name.startswith(PAST):
                given[name] = torch.zeros(1, *(size if isinstance(size, int) else 0 for size in shape[1:]))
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
