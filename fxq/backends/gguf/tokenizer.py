"""A tokenizer as a file's metadata: its tokens, its chat template, and the tokens that start and end a text."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from enum import IntEnum
from typing import Any

from fxq.backends.gguf.splitting import SPACE, Rules, splitting_settings, unlike
from fxq.errors import FxqError, some

WAY_OUT = "Pass the one that goes with the model to export, as tokenizer="

_BYTE, _MARKER = re.compile(r"<0x[0-9A-F]{2}>"), re.compile(r"<\|.+\|>")
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# llama.cpp stops at these whatever the file says.
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
# In a file with Phi-3's name, llama.cpp drops the spaces after all added tokens but these.
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}
_PLACEHOLDERS = ("image_token", "audio_token", "video_token")  # the text half of a model may have no row for these


class TokenType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def tokenizer_metadata(tokenizer: Any, rows: int, ends: Sequence[int]) -> dict[str, Any]:
    """For a model with so many `rows` in its table, whose generation stops at `ends`.

    Raises:
        FxqError: if llama.cpp would give other tokens, or the tokenizer does not fit the model.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise FxqError(
            "The target 'llama.cpp' takes a tokenizer of transformers that can save a tokenizer.json, not a "
            f"{type(tokenizer).__name__}. Load one with AutoTokenizer.from_pretrained."
        )
    rules, named = json.loads(tokenizer.backend_tokenizer.to_str()), _tokens_by_id(tokenizer, rows)
    settings, tokens = splitting_settings(rules), [named.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [TokenType.NORMAL if index in named else TokenType.UNUSED for index in range(rows)]
    for added in (added for added in rules["added_tokens"] if added["id"] < rows):
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    settings |= _special_tokens(tokenizer, tokens, ends)
    if settings["model"] == "llama":
        settings |= _pieces(rules, tokens, types)
    else:
        merges = list(map(" ".join, rules["model"]["merges"])) or [" "]  # the list may not be missing or empty
        settings |= {"tokens": tokens, "token_type": types, "merges": merges}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return metadata | _stripping(rules["added_tokens"]) | _chat_templates(tokenizer.chat_template)


def _tokens_by_id(tokenizer: Any, rows: int) -> dict[int, str]:
    placeholders = {str(getattr(tokenizer, name)) for name in _PLACEHOLDERS if hasattr(tokenizer, name)}
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    if beyond := sorted(token for index, token in tokens.items() if index >= rows and token not in placeholders):
        raise FxqError(f"The model has {rows} tokens, and lacks the tokenizer's {some(map(repr, beyond))}. {WAY_OUT}.")
    return tokens


def _pieces(rules: Rules, tokens: Sequence[str], types: Sequence[TokenType]) -> dict[str, Any]:
    """In place of merges, llama.cpp joins the two neighbours that make the token with the highest score."""
    model, normalized = rules["model"], {added["content"] for added in rules["added_tokens"] if added["normalized"]}
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    known, pieces, kinds = set(tokens), [], []
    for token, kind in zip(tokens, types, strict=True):
        if _BYTE.fullmatch(token):
            kind = TokenType.BYTE
        elif token == model.get("unk_token"):
            kind = TokenType.UNKNOWN
        elif kind == TokenType.USER_DEFINED and SPACE in token:  # it would be matched and printed as it stands
            kind, token = (kind, token.replace(SPACE, " ")) if token in normalized else (TokenType.NORMAL, token)
        elif kind == TokenType.NORMAL and token not in ranks and _is_pair(token, known):
            raise unlike(f"has no merge for its token {token!r}")
        pieces.append(token)
        kinds.append(kind)
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return {"tokens": pieces, "token_type": kinds, "scores": scores}


def _is_pair(token: str, known: Set[str]) -> bool:
    return any({token[:cut], token[cut:]} <= known for cut in range(1, len(token)))


def _special_tokens(tokenizer: Any, tokens: Sequence[str], ends: Sequence[int]) -> dict[str, Any]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    marked = list(zip(encoded.input_ids, encoded.special_tokens_mask, strict=True))
    first = next((index for index, (_, is_added) in enumerate(marked) if not is_added), 0)
    before, after = ([token for token, is_added in part if is_added] for part in (marked[:first], marked[first:]))
    if len(before) > 1 or after not in ([], [tokenizer.eos_token_id]):
        raise unlike(f"surrounds a text with the tokens {before} and {after}")
    ids = {
        "bos_token_id": before[0] if before else tokenizer.bos_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
    }
    settings = {key: index for key, index in ids.items() if index is not None}
    settings |= _end_tokens(tokens, [tokenizer.eos_token_id, *ends])
    return settings | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _end_tokens(tokens: Sequence[str], ends: Sequence[int | None]) -> dict[str, Any]:
    """The first is the one that a chat template knows as `eos_token`."""
    if not (distinct := [end for end in dict.fromkeys(ends) if end is not None]):
        raise FxqError("The model has no end token, and llama.cpp would make one up. Set the tokenizer's eos_token.")
    keyed = [distinct[0], *(end for end in distinct[1:] if tokens[end] not in _KNOWN_ENDS)]
    if lost := [repr(tokens[end]) for end in keyed[len(_END_KEYS) :]]:
        raise FxqError(
            f"llama.cpp has room for {len(_END_KEYS)} end tokens, and would not stop at {some(lost)}. Name fewer in "
            "the model's generation_config.eos_token_id."
        )
    return dict(zip(_END_KEYS, keyed, strict=False)) | {"eos_token_ids": distinct}  # Ollama reads the list


def _stripping(added_tokens: Sequence[Rules]) -> dict[str, str]:
    """An added token may take the spaces beside it along. That is refused only for one that plain text may hold."""
    stripping = {added["content"] for added in added_tokens if added["rstrip"]}
    is_phi3 = "</s>" in stripping and {added["content"] for added in added_tokens} - stripping == _UNSTRIPPED_IN_PHI3
    for added in added_tokens:
        settings = (name for name in ("single_word", "lstrip", *["rstrip"] * (not is_phi3)) if added[name])
        if (setting := next(settings, None)) and not (added["special"] or _MARKER.fullmatch(added["content"])):
            raise unlike(f"has {setting}=True for its token {added['content']!r}")
    return {"general.name": "Phi-3"} if is_phi3 else {}


def _chat_templates(templates: str | Mapping[str, str] | None) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, Mapping) else {"default": templates}
    metadata = {"tokenizer.chat_template": named.pop("default", None), "tokenizer.chat_templates": list(named)}
    metadata |= {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
    return {key: value for key, value in metadata.items() if value}
