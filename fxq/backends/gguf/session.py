"""Running a file in llama.cpp, whose programs take text and not tokens."""

import functools
import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.backends.gguf.splitting import SPACE
from fxq.backends.gguf.tokenizer import TokenType
from fxq.errors import FxqError
from fxq.execution.artifacts import Session

_TIMED_TOKENS = 16
_SPELLED = (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE)


class LlamaCppSession(Session):
    """It takes the tokens that `retokenized` gives."""

    title, has_real_speed = "llama.cpp", False  # each call loads the file
    exact_db = 30.0  # its cache and its attention are float16

    def __init__(self, path: Path) -> None:
        self._gguf, self._path = require("gguf", "gguf"), path
        reader, decoders = self._gguf.GGUFReader(path), require("tokenizers.decoders", "gguf")
        self._tokens, self._types, model = (
            reader.fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "model")
        )
        pieces = [decoders.Replace(SPACE, " "), decoders.ByteFallback()]
        self._decoder = decoders.Sequence(pieces) if model == "llama" else decoders.ByteLevel()
        self._logits: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tokens = inputs[0][0].tolist()
        if tuple(tokens) not in self._logits and self.retokenized(tokens) != tokens:
            raise ValueError("llama.cpp cuts the text of these tokens into others")
        return [self._logits[tuple(tokens)][None]]

    def retokenized(self, tokens: Sequence[int]) -> list[int]:
        """As many of llama.cpp's tokens for their text. A text that has too few is repeated."""
        text = self._decoder.decode([self._tokens[token] for token in tokens if self._types[token] in _SPELLED]) or "."
        found, logits = self._run(text)
        while len(found) < len(tokens):
            found, logits = self._run(text := 2 * text)
        self._logits[tuple(found := found[: len(tokens)])] = logits[: len(tokens)]
        return found

    @functools.cached_property
    def tokens_per_second(self) -> float:  # type: ignore[override]
        timed = self._program("llama-bench", "-p", "0", "-n", str(_TIMED_TOKENS), "-r", "1", "-o", "json")
        return json.loads(timed)[0]["avg_ts"]

    def _run(self, text: str) -> tuple[list[int], Tensor]:
        """Its tokens, and the logits of each."""
        with tempfile.TemporaryDirectory() as folder:
            prompt, results = Path(folder, "prompt.txt"), Path(folder, "results.gguf")
            most_tokens = str(prompt.write_bytes(text.encode()) + 2)
            settings = "--override-kv", "tokenizer.ggml.add_space_prefix=bool:false"  # the text has its space already
            self._program(
                "llama-results", "-bf", prompt, "-o", results, "-c", most_tokens, "-b", most_tokens, *settings
            )
            saved = {tensor.name: torch.tensor(tensor.data) for tensor in self._gguf.GGUFReader(results).tensors}
        return saved["tokens"].tolist(), saved["logits"].view(len(saved["tokens"]), -1)

    def _program(self, name: str, *arguments: str | Path) -> str:
        """What it prints."""
        command = [name, "-m", self._path, "-t", str(torch.get_num_threads()), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise FxqError(f"{name} cannot run {self._path.name}. It ends with: {done.stderr[-400:].strip()}")
        return done.stdout


def is_installed() -> bool:
    return all(map(shutil.which, ("llama-results", "llama-bench")))
