"""A file's tokenizer against the one that it came from."""

import contextlib
import json

import gguf
import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2

import fxq
from fxq.backends.gguf.metadata import model_metadata
from fxq.backends.gguf.tokenizer import tokenizer_metadata
from fxq.backends.gguf.writer import write_metadata
from tests.backends.gguf.support import (
    CHAT_TEMPLATE,
    ROWS,
    TEXT,
    byte_level,
    decoder,
    llama_cpp_tokens,
    needs_llama_cpp,
    sentencepiece,
)

LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
REST, CONTRACTION = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
TEKKEN = rf"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*|\p{{N}}|{REST}"
GPT4O = rf"{UPPER}*{LOWER}+{CONTRACTION}|{UPPER}+{LOWER}*{CONTRACTION}|\p{{N}}{{1,3}}|{REST}"


def changed(tokenizer, added=(), **parts):
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    tokenizer.add_tokens(list(added))
    return tokenizer


def of_class(cls, adds_space):
    """With the rules that a class of transformers gives it."""
    model = json.loads(sentencepiece(adds_space=adds_space).backend_tokenizer.to_str())["model"]
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    return cls(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), add_bos_token=True, **names)


def phi3():
    stripping = [AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|end|>")]
    return changed(sentencepiece(), [*stripping, AddedToken("<|endoftext|>", special=True)])


STARTING = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
TOKENIZERS = {
    "gpt-2": lambda: changed(byte_level(use_regex=True), ["other text"]),
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "qwen2": lambda: changed(byte_level(QWEN2), normalizer=normalizers.NFC()),
    "dbrx": lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True)),
    "llama-bpe": lambda: changed(byte_level(LLAMA3, ignore_merges=True), post_processor=STARTING),
    "tekken": lambda: byte_level(TEKKEN, ignore_merges=True),
    "gpt-4o": lambda: byte_level(GPT4O),
    "Llama 2": sentencepiece,
    "Mistral": lambda: of_class(transformers.LlamaTokenizer, adds_space=True),
    "Gemma": lambda: changed(
        of_class(transformers.GemmaTokenizer, adds_space=False), ["▁the", AddedToken("▁▁", normalized=False)]
    ),
    "Phi-3": phi3,
}


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_same_tokens(name, tmp_path):
    tokenizer, path = TOKENIZERS[name](), tmp_path / "vocabulary.gguf"
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        write_metadata(writer, model_metadata(decoder(), tokenizer))
    # After a special token, transformers' class for Mistral adds no space. The manual names that difference.
    text = TEXT + ("</s>" if name == "Mistral" else "</s>\n the end<s>the")
    assert llama_cpp_tokens(path, text) == tokenizer(text).input_ids


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: byte_level(r"\w+|\W"), r"patterns \['\\\\w"),
        (lambda: byte_level(QWEN2, ignore_merges=True), "ignore_merges=True"),
        (lambda: changed(byte_level(QWEN2), normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: changed(byte_level(), pre_tokenizer=pre_tokenizers.ByteLevel()), "'add_prefix_space': True"),
        (lambda: changed(byte_level(QWEN2), [AddedToken("word", lstrip=True)]), "lstrip=True for its token 'word'"),
        (lambda: changed(byte_level(QWEN2), map(str, range(1000, 1000 + ROWS))), "lacks the tokenizer's '1"),
        (lambda: changed(sentencepiece(), normalizer=normalizers.NFKC()), "NFKC"),
        (lambda: changed(sentencepiece(), pre_tokenizer=pre_tokenizers.Metaspace()), "splits at spaces"),
        (lambda: changed(sentencepiece(), model=tokenizers.models.WordPiece()), "WordPiece"),
        (lambda: "a name", "not a str"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(make, named):
    with pytest.raises(fxq.FxqError, match=named):
        tokenizer_metadata(make(), ROWS, [])


def test_a_published_tokenizer_is_refused_before_a_batch_is_read(tmp_path):
    for part in (decoder(), byte_level(r"\w+|\W")):
        part.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(fxq.FxqError, match="tokenizer splits text"):
        fxq.quantize(model, map(pytest.fail, ["a batch was read"]), target="llama.cpp")


def test_every_end_token_has_a_key_or_a_name_that_llama_cpp_knows():
    tokenizer = changed(byte_level(QWEN2), added := ["<|im_end|>", "<a>", "<b>", "<c>"])
    known, first, second, third = tokenizer.convert_tokens_to_ids(added)
    metadata = tokenizer_metadata(tokenizer, ROWS, [known, first, second])
    assert [metadata[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot", "eom")] == [2, first, second]
    assert metadata["tokenizer.ggml.eos_token_ids"] == [2, known, first, second]
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    with pytest.raises(fxq.FxqError, match="would not stop at '<c>'"):
        tokenizer_metadata(tokenizer, ROWS, [first, second, third])
