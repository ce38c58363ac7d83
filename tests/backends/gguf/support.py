"""Tiny tokenizers of each kind, and decoders that go with them."""

import functools
import json
import subprocess

import pytest
import tokenizers
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from fxq.backends.gguf.session import is_installed
from tests.support import tiny_decoder

HAS_LLAMA_CPP = is_installed()
needs_llama_cpp = pytest.mark.skipif(not HAS_LLAMA_CPP, reason="llama.cpp is not installed")

ROWS = 448
TEXT = (
    "The weights of 12345 models weren't rounded; THEY'RE kept in 2048 blocks, as McDonald's theatreGoers know.\n\n"
    "  def rounded(weights):\n\treturn [round(weight) for weight in weights]  # a/b//\n/c ...\r\n"
    "Größe, naïve, 東京, ٣ and 🙂 are there, then: the end of the other text.   \n"
)
CHAT_TEMPLATE = "{% for message in messages %}<s>{{ message['content'] }}</s>{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>"]
NAMES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}


def byte_level(*steps, ignore_merges=False, use_regex=False):
    """`steps` cut the text up. A string among them is a pattern."""
    steps = [pre_tokenizers.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    # It learns merges across all cuts, so that a cut in the wrong place shows.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=ROWS - 8, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=4, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **NAMES)


def sentencepiece(*, adds_space=True):
    """As Llama 2's is, or else as Gemma's."""
    marking = [*[normalizers.Prepend("▁")] * adds_space, normalizers.Replace(" ", "▁")]
    trained = tokenizers.Tokenizer(models.BPE())
    trained.normalizer = normalizers.Sequence(marking)
    special = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=ROWS - 8, special_tokens=special, max_token_length=6, show_progress=False)
    trained.train_from_iterator([TEXT.encode("ascii", "ignore").decode().replace("\n", "")], trainer)
    learned = json.loads(trained.to_str())["model"]
    model = models.BPE(learned["vocab"], list(map(tuple, learned["merges"])), unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = trained.normalizer
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **NAMES)


@functools.cache
def usual_tokenizer():
    return byte_level(use_regex=True)


def decoder(family="llama", **settings):
    return tiny_decoder(family, **{"vocab_size": ROWS} | settings)


def text_batches(tokenizer=None):
    """Two, of 48 tokens."""
    ids = (tokenizer or usual_tokenizer())(TEXT, return_tensors="pt").input_ids
    return [ids[:, :96].view(2, 48), ids[:, -96:].view(2, 48)]


def llama_cpp_tokens(path, text):
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
