"""Folders and saved files of a transformers model on a GPU."""

import pytest
import torch
import transformers

import fxq
from tests.support import small_bert, sqnr, tiny_decoder, tokens

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:The folder has no tokenizer"),
]


def decoder():
    return tiny_decoder("llama", tie_word_embeddings=True), lambda: {"input_ids": torch.randint(100, (4, 12))}


def translator():
    config = transformers.T5Config(
        vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    return model, lambda: tokens(9) | {"decoder_input_ids": torch.randint(100, (4, 7))}


def encoder():
    return small_bert(), lambda: tokens(9)


def on_gpu(build):
    torch.manual_seed(0)
    model, batch = build()
    return model.cuda(), [{name: tensor.cuda() for name, tensor in batch().items()} for _ in range(3)]


@pytest.mark.parametrize(("build", "scheme"), [(decoder, "w8a8"), (translator, "w8"), (encoder, "w8a8")])
def test_a_folder_is_written_and_verified(build, scheme, tmp_path):
    model, batches = on_gpu(build)
    (quantized := fxq.quantize(model, batches, scheme=scheme, effort="fast")).export(tmp_path)
    found = fxq.verify(quantized, tmp_path, batches, samples=2)
    assert not found.is_wrong and found.sqnr > 20
    assert all(tensor.is_cuda for tensor in quantized.state_dict().values())


def test_a_saved_decoder_runs_and_exports_on_the_gpu_again(tmp_path):
    model, batches = on_gpu(decoder)
    (quantized := fxq.quantize(model, batches, scheme="w4")).save(tmp_path / "saved.fxq")
    (loaded := fxq.load(tmp_path / "saved.fxq").cuda()).export(f"{tmp_path}/out/")
    assert sqnr(quantized(**batches[0]).logits, loaded(**batches[0]).logits) > 60
    assert not fxq.verify(loaded, tmp_path / "out", batches, samples=2).is_wrong
