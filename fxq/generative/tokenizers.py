"""Giving a folder the tokenizer or processor that fits its model."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq._support.manifest import Manifest
from fxq.capture.revisions import download
from fxq.capture.skeleton import REVISION, Skeleton
from fxq.errors import FolderWarning, FxqError, first_line, warn

_VOCABULARY = (
    "tokenizer*.json", "tokenizer.model", "vocab.*", "merges.txt", "*piece*.model", "*.spm", "*.tiktoken", "bpe.codes",
    "tekken.json",
)  # fmt: skip
_TOKENIZER = (
    *_VOCABULARY, "special_tokens_map.json", "added_tokens.json", "normalizer.json", "chat_template.*",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
# What processors and sentence-transformers read.
_PROCESSING = (
    "*processor_config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
    "[0-9]_*/config.json", "[0-9]_*/model.safetensors",
)  # fmt: skip
# The text half of a model keeps the tokenizer of the whole, but not always a row for these.
_PLACEHOLDERS = ("image_token", "audio_token", "video_token")
_PADDING_STEP = 8  # a table with spare rows has a multiple of this many
_WAY_OUT = "Pass the one that goes with the model to export, as tokenizer="


def write_tokenizer(folder: Path, destination: Path, skeleton: Skeleton, tokenizer: Any, *, has_tokens: bool) -> None:
    """Into `folder`, which is to replace fxq's files in `destination`.

    It is `tokenizer`, or else one that the user has put there, or else the one that came with the model.
    """
    try:
        origin, why_none = _origin_of(skeleton), "none came with the model"
    except Exception as error:  # a hub's errors share no base class
        origin, why_none = None, f"{skeleton.config['_name_or_path']} gave {first_line(error)}"
    vocabulary = _Vocabulary(skeleton, origin) if has_tokens and _rows(skeleton.config) else None
    if origin:
        _copy(origin, folder, _matches(origin, _PROCESSING))
    if tokenizer is not None:
        _write_given(folder, tokenizer, vocabulary)
        return
    is_users = Manifest.read(destination).is_users
    # Such a name as vocab.txt alone may be any list of the user's.
    essential = {"tokenizer.json", "tokenizer_config.json", *(_matches(origin, _VOCABULARY) if origin else ())}
    if any(map(is_users, essential)):
        _copy(destination, folder, _matches(destination, _TOKENIZER))  # whole, since parts of two do not go together
        if vocabulary and (misfit := vocabulary.misfit(vocabulary.load(folder))):
            warn(f"Your tokenizer in {destination} stays, but {misfit}. Replace it.", FolderWarning)
    elif origin and (misfit := _write_published(folder, origin, vocabulary)):
        why_none = f"the model's tokenizer does not fit it: {misfit}"
    _copy(destination, folder, filter(is_users, _matches(destination, _TOKENIZER + _PROCESSING)))
    if not _matches(folder, _VOCABULARY if has_tokens else _VOCABULARY + _PROCESSING):
        warn(f"The folder has no tokenizer or processor, since {why_none}. {_WAY_OUT}.", FolderWarning)


class _Vocabulary:
    """The tokens that a model has rows for."""

    def __init__(self, skeleton: Skeleton, origin: Path | None) -> None:
        self._skeleton, self.rows = skeleton, _rows(skeleton.config)
        config = origin and origin / "config.json"
        published = _rows(json.loads(config.read_bytes())) if config and config.is_file() else 0
        self.is_resized = published not in (0, self.rows)

    def load(self, source: Path) -> Any:
        """The tokenizer there, as a folder would give it. None if it needs code or libraries that are not at hand."""
        with tempfile.TemporaryDirectory() as scratch:
            _copy(source, folder := Path(scratch), _matches(source, _TOKENIZER))
            (folder / "config.json").write_text(json.dumps(self._skeleton.config), encoding="utf-8")
            try:
                return require("transformers", "transformers").AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                )
            except Exception:  # tokenizers raises the base class itself
                return None

    def misfit(self, tokenizer: Any) -> str | None:
        if tokenizer is None:
            return None
        placeholders = {str(getattr(tokenizer, name)) for name in _PLACEHOLDERS if hasattr(tokenizer, name)}
        ids = {index: token for token, index in tokenizer.get_vocab().items() if token not in placeholders}
        if (last := max(ids, default=0)) >= self.rows:
            return f"it gives {ids[last]!r} the id {last}, and the model has only {self.rows} tokens"
        if missing := set(end_tokens(self._skeleton.generation or {}, self.rows)) - ids.keys():
            return f"it lacks the model's end token, {min(missing)}"
        return None


def end_tokens(generation: Mapping[str, Any], rows: int) -> list[int]:
    """Those at which `generate` stops."""
    ends = generation.get("eos_token_id")
    return [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None and 0 <= end < rows]


def _write_given(folder: Path, given: Any, vocabulary: _Vocabulary | None) -> None:
    if not hasattr(given, "save_pretrained"):
        raise FxqError(
            f"tokenizer= takes a tokenizer or processor of transformers, not a {type(given).__name__}. Load one with "
            "AutoTokenizer.from_pretrained."
        )
    if vocabulary and hasattr(tokenizer := getattr(given, "tokenizer", given), "get_vocab"):
        misfit, rows = vocabulary.misfit(tokenizer), vocabulary.rows
        if vocabulary.is_resized and len(tokenizer) < rows and rows % _PADDING_STEP:
            misfit = f"it has {len(tokenizer)} tokens, and the model was resized to {rows}"
        if misfit:
            raise FxqError(f"The tokenizer does not fit the model: {misfit}. {_WAY_OUT}.")
    given.save_pretrained(folder)


def _write_published(folder: Path, origin: Path, vocabulary: _Vocabulary | None) -> str | None:
    """Or return why it does not fit."""
    if vocabulary and _matches(origin, _VOCABULARY) and (tokenizer := vocabulary.load(origin)) is not None:
        if misfit := vocabulary.misfit(tokenizer):
            return misfit
        if vocabulary.is_resized and len(tokenizer) != vocabulary.rows:
            warn(
                f"The model was resized to {vocabulary.rows} tokens. The folder's tokenizer is the one that it came "
                f"with, which has {len(tokenizer)} and lacks any that you added. {_WAY_OUT}.",
                FolderWarning,
            )
    _copy(origin, folder, _matches(origin, _TOKENIZER))
    return None


def _origin_of(skeleton: Skeleton) -> Path | None:
    """The folder that the model was loaded from, or the Hub's files at its revision."""
    name, revision = skeleton.config.get("_name_or_path"), skeleton.config.get(REVISION, "main")
    if name and Path(name).is_dir():
        return Path(name)
    if not (name and revision):  # the name of a folder that is gone may be a stranger's on the Hub
        return None
    return download(name, revision, ["config.json", *_TOKENIZER, *_PROCESSING])


def _rows(config: Mapping[str, Any]) -> int:
    """0 if the configuration does not say."""
    parts = (config.get("text_config"), config, config.get("decoder"))
    return next((part["vocab_size"] for part in parts if isinstance(part, Mapping) and part.get("vocab_size")), 0)


def _matches(folder: Path, patterns: Iterable[str]) -> set[str]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix() for file in files}


def _copy(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
