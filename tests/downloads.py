"""Tiny stand-ins for the pretrained models and the data that the manual names."""

import inspect
import string
from pathlib import Path

import numpy as np
import soundfile
import timm
import tokenizers
import transformers
from PIL import Image

from tests.support import images, tiny_decoder

TOKENS = ["<pad>", "<s>", "</s>", *string.ascii_letters, *string.digits, *string.punctuation, " "]
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


def stand_in_for_downloads(monkeypatch):
    """In the current folder, since transformers takes a name for a path before it asks the Hub."""
    create_model = timm.create_model
    small = {"pretrained_cfg_overlay": {"input_size": (3, 32, 32)}, "layers": (1, 1, 1, 1)}
    if "channels" in inspect.signature(timm.models.ResNet).parameters:
        small["channels"] = (8, 8, 16, 16)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create_model(name, **small))
    published = {
        "sentence-transformers/all-MiniLM-L6-v2": (_encoder(), _tokenizer()),
        "HuggingFaceTB/SmolLM2-135M-Instruct": (tiny_decoder("llama", max_position_embeddings=512), _tokenizer()),
        "openai/whisper-tiny": (_whisper(), transformers.WhisperFeatureExtractor(8, chunk_length=1), _tokenizer()),
    }
    for name, parts in published.items():
        for part in parts:
            part.save_pretrained(name)
    _write_data()


def _write_data():
    chance = np.random.default_rng(0)
    for name in ("sentences.txt", "text.txt"):
        Path(name).write_text("".join("".join(chance.choice(TOKENS[3:], 8 + line)) + "\n" for line in range(8)))
    Path("photos").mkdir()
    Path("recordings").mkdir()
    for index, image in enumerate(images(count=1, size=32)[0]):
        Image.fromarray((255 * image.sigmoid()).byte().permute(1, 2, 0).numpy()).save(f"photos/{index}.png")
        soundfile.write(f"recordings/{index}.wav", chance.normal(0, 0.1, 8000), 16000)


def _tokenizer():
    vocabulary = {token.replace(" ", "Ġ"): index for index, token in enumerate(TOKENS)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    characters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    characters.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def _encoder():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return transformers.BertModel(transformers.BertConfig(vocab_size=100, initializer_range=0.2, **sizes))


def _whisper():
    half = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{name}_{key}": size for name in ("encoder", "decoder") for key, size in half.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=100, d_model=32, num_mel_bins=8, max_source_positions=50, init_std=0.1, **sizes, **tokens
    )
    config.begin_suppress_tokens = None
    return transformers.WhisperForConditionalGeneration(config)
