"""Recognizing how a tokenizer cuts text up, among the ways that llama.cpp has built in.

The rules are those of a `tokenizer.json`. A file cannot hold them: it only names one of those ways.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from fxq.errors import FxqError

Rules = Mapping[str, Any]

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells one

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS])


# By the patterns that cut the text in turn, and by whether a piece that is in the vocabulary skips the merges.
_BYTE_LEVEL = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_by_words(_DIGIT),), False): "qwen2",
    ((_by_words(_THREE_DIGITS),), False): "dbrx",
    ((_by_words(_THREE_DIGITS),), True): "llama-bpe",
    ((_by_case("", _DIGIT),), True): "tekken",
    ((_by_case(f"{_CONTRACTION}?", _THREE_DIGITS),), False): "gpt-4o",
}


def splitting_settings(rules: Rules) -> dict[str, Any]:
    """The file's keys for it, after `tokenizer.ggml.`."""
    model = rules["model"]
    if model["type"] != "BPE":
        raise unlike(f"is a {model['type']} model")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise unlike(f"has {setting}={model[setting]!r}")
    # llama.cpp leaves NFC out. That changes only text in which accents stand apart from their letters.
    normalizers = [step for step in _steps(rules["normalizer"]) if step["type"] != "NFC"]
    steps = [*normalizers, *_steps(rules["pre_tokenizer"])]
    if any(step["type"] == "ByteLevel" for step in steps):
        return {"model": "gpt2", "pre": _byte_level_name(steps, bool(model.get("ignore_merges")))}
    return {"model": "llama", "pre": "default", "add_space_prefix": _adds_space(steps, model)}


def unlike(cause: str) -> FxqError:
    return FxqError(
        f"The model's tokenizer {cause}, so llama.cpp would give other tokens. Choose another target, such as 'vllm'."
    )


def _byte_level_name(steps: list[Rules], skips_merges: bool) -> str:
    patterns = []
    for step in steps:
        keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
        if step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
            patterns.append(step["pattern"]["Regex"])
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(_DIGIT)
        elif step["type"] == "ByteLevel" and not step["add_prefix_space"] and step is steps[-1]:
            patterns += [_GPT2] * step["use_regex"]
        else:
            raise unlike(f"has the step {step}")
    if (key := (tuple(patterns), skips_merges)) not in _BYTE_LEVEL:
        raise unlike(f"splits text by the patterns {patterns}, with ignore_merges={skips_merges}")
    return _BYTE_LEVEL[key]


def _adds_space(steps: list[Rules], model: Rules) -> bool:
    """Whether a tokenizer in the style of SentencePiece puts a space before the text."""
    marks_spaces = adds_space = False
    for step in steps:
        kind, is_on_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == SPACE:
            adds_space = True
        elif kind == "Replace" and is_on_spaces and step["content"] == SPACE:
            marks_spaces = True
        elif kind == "Metaspace" and step["replacement"] == SPACE:
            if step["split"] and any(SPACE in token[1:] for token in model["vocab"]):
                raise unlike("splits at spaces, yet has tokens with a space inside")
            marks_spaces, adds_space = True, adds_space or step["prepend_scheme"] != "never"
        elif not (kind == "Split" and is_on_spaces and marks_spaces and not step["invert"]):  # none is left to split at
            raise unlike(f"has the step {step}")
    if not (marks_spaces and model.get("byte_fallback")):
        raise unlike("is neither byte-level BPE nor SentencePiece with byte_fallback")
    if model.get("ignore_merges"):
        raise unlike("has ignore_merges=True")
    return adds_space


def _steps(step: Rules | None) -> Iterator[Rules]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step
