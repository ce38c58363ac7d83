"""A transformers model, with the ways to turn data into its batches."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fxq._support.extras import require
from fxq.capture.deferring import is_large
from fxq.cli.audio import read_audio
from fxq.cli.checkpoints import defer_weights
from fxq.cli.reading import Reading
from fxq.cli.texts import read_texts
from fxq.cli.tokenizing import Tokenizing
from fxq.errors import FxqError, first_line

_MOST_GENERATED = 48


class Pretrained:
    """A large model that generates leaves its weights in their files."""

    def __init__(self, name: str, device: str | None) -> None:
        self._name, self._library = name, require("transformers", "transformers")
        config = self._library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = getattr(self._library, (config.architectures or ["AutoModel"])[0], self._library.AutoModel)
        # The fused attention has no soft cap.
        settings = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        with torch.device("meta"):
            hollow = getattr(architecture, "_from_config", None) and architecture._from_config(config, **settings)
        is_deferred = is_large(hollow)
        self.model = architecture.from_pretrained(name, dtype="auto" if is_deferred else torch.float32, **settings)
        self.model.config.dtype = config.dtype or self.model.config.dtype  # as published, for a checkpoint to keep
        if is_deferred:
            folder = Path(self._library.utils.cached_file(name, "config.json")).parent
            defer_weights(self.model, folder, torch.device(device or "cpu"))
        self._processor = functools.cache(self._load_processor)

    def from_images(self, images: list[Any]) -> Any:
        return self._with_answers(self._processor("AutoImageProcessor")(images, return_tensors="pt"))

    def from_sounds(self, files: Sequence[Path]) -> Any:
        extractor = self._processor("AutoFeatureExtractor")
        sounds = [read_audio(file, extractor.sampling_rate) for file in files]
        padding = {} if hasattr(extractor, "n_samples") else {"padding": True}  # one with a fixed length pads to that
        features = extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt", **padding)
        return self._with_answers(features)

    def from_texts(self, path: Path, columns: Sequence[str], samples: int, batch_size: int) -> Reading:
        tokenizer, generates = self._processor("AutoTokenizer"), self.model.can_generate()
        # Where the files are missing, transformers makes up a tokenizer to which every word is unknown.
        if tokenizer.get_vocab().keys() <= {*tokenizer.all_special_tokens, "▁"}:
            raise FxqError(f"hf:{self._name} has no tokenizer. Save one in it, or give its inputs as an .npz file.")
        texts = read_texts(path, columns, for_chat=generates and bool(tokenizer.chat_template))
        tokenizing = Tokenizing(self.model, tokenizer, texts)
        if generates and not self.model.config.is_encoder_decoder:
            return tokenizing.in_windows(samples)
        reading = tokenizing.in_batches(samples, batch_size)
        return dataclasses.replace(reading, batches=map(self._with_answers, reading.batches))

    def _with_answers(self, batch: Any) -> Any:
        """A decoder after an encoder is calibrated on what the float model itself says."""
        if not (self.model.config.is_encoder_decoder and self.model.can_generate()):
            return batch
        made = self.model.generate(
            **batch.to(self.model.device),
            max_new_tokens=_MOST_GENERATED,
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
        )
        return {**batch, "decoder_input_ids": made["sequences"]}

    def _load_processor(self, kind: str) -> Any:
        try:
            return getattr(self._library, kind).from_pretrained(self._name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise FxqError(
                f"hf:{self._name} has no {kind}: {first_line(error)}. Give its inputs as an .npz file."
            ) from error
