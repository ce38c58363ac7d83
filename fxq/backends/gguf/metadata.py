"""All that a file holds beside the model's tensors, and its size."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.backends.gguf.architectures import Decoder
from fxq.backends.gguf.tokenizer import WAY_OUT, tokenizer_metadata
from fxq.capture.revisions import download
from fxq.errors import FxqError, first_line
from fxq.generative.tokenizers import end_tokens

_FILES = (
    "config.json", "tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json",
    "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja",
)  # fmt: skip
TENSOR_ENTRY_BYTES = 112  # its name, shape and place, and its padding
_HEADER_BYTES = 256  # with the keys that depend on the tensors
# For a tokenizer that is not known yet. Published ones take up to about 60 for each token.
_BYTES_FOR_A_TOKEN, _TEMPLATE_BYTES = 64, 1 << 14


class NoTokenizerError(FxqError):
    """None came with the model that still fits it."""


def model_metadata(model: Any, tokenizer: Any) -> dict[str, Any]:
    rows = model.config.get_text_config().vocab_size
    ends = end_tokens(model.generation_config.to_dict(), rows)
    name = {"general.basename": Path(model.name_or_path).name} if model.name_or_path else {}
    return name | Decoder(model).settings | tokenizer_metadata(tokenizer, rows, ends)


def metadata_bytes(model: Any, revision: str | None) -> int:
    """With the tokenizer that came with the model, or else with room for any."""
    decoder = Decoder(model)
    rope = sum(TENSOR_ENTRY_BYTES + factors.nbytes for factors in decoder.rope_factors.values())
    try:
        stored = _stored_bytes(model_metadata(model, published_tokenizer(model, revision)))
    except NoTokenizerError:
        rows = model.config.get_text_config().vocab_size
        stored = _stored_bytes(decoder.settings) + _BYTES_FOR_A_TOKEN * rows + _TEMPLATE_BYTES
    return _HEADER_BYTES + rope + stored


def published_tokenizer(model: Any, revision: str | None) -> Any:
    """From the folder that the model was loaded from, or from the Hub at `revision`."""
    transformers, name = require("transformers", "gguf"), model.name_or_path
    if not (name and (revision or Path(name).is_dir())):  # the name of a folder that is gone may be a stranger's
        raise NoTokenizerError(f"A GGUF file needs a tokenizer, and none came with the model. {WAY_OUT}.")
    try:
        folder = Path(name) if Path(name).is_dir() else download(name, str(revision), _FILES)
        config = json.loads((folder / "config.json").read_bytes())
        # AutoTokenizer may put the rules of the architecture's usual tokenizer in place of those in the file.
        has_rules = (folder / "tokenizer.json").is_file()
        if not (has_rules or (folder / "tokenizer_config.json").is_file()):
            raise FileNotFoundError("there is no tokenizer.json")
        loader = transformers.PreTrainedTokenizerFast if has_rules else transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # those of a hub and of tokenizers share no base class
        raise NoTokenizerError(
            f"A GGUF file needs a tokenizer, and {name} gave {first_line(error)}. {WAY_OUT}."
        ) from error
    rows = model.config.get_text_config().vocab_size
    if config.get("text_config", config).get("vocab_size", rows) != rows != len(tokenizer):
        raise NoTokenizerError(f"The model was resized to {rows} tokens, and {name} has {len(tokenizer)}. {WAY_OUT}.")
    return tokenizer


def _stored_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(_stored_bytes(key) + 4 + _stored_bytes(entry) for key, entry in value.items())
    if isinstance(value, list):
        return 12 + sum(map(_stored_bytes, value))
    return 8 + len(value.encode()) if isinstance(value, str) else 4
