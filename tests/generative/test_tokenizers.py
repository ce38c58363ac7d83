"""A folder's tokenizer is the one that goes with its model."""

import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

import fxq
from fxq.errors import FolderWarning
from tests.support import mlp, noise, small_bert

TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "w1 {{ messages[0].content }}"}


@pytest.fixture(autouse=True)
def without_graphs(tmp_path, monkeypatch):
    """They take most of the time, and other tests judge them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fxq.onnx.backend.OnnxBackend.write", lambda self, graph, path, **_: path.touch())
    monkeypatch.setattr("fxq.onnx.backend.OnnxBackend._artifact", lambda *_: SimpleNamespace(check=lambda: None))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FolderWarning)
        yield


def words(count=100, prefix="w", **settings):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"{prefix}{n}": n for n in range(count)}, f"{prefix}0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **settings)


def published(folder, tokenizer):
    small_bert().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return transformers.AutoModel.from_pretrained(folder)


def quantized(model):
    return fxq.quantize(model, [torch.randint(50, (4, 8))], scheme="w8", effort="fast")


def written():
    return transformers.AutoTokenizer.from_pretrained("out")


def test_chat_templates_are_written_and_the_users_own_tokenizer_stays():
    Path("out").mkdir()
    Path("out/vocab.csv").write_text("no tokenizer")
    (model := quantized(published("base", words(90, chat_template=TEMPLATES)))).export("out/")  # with spare rows
    assert written().chat_template == TEMPLATES

    Path("out/chat_template.jinja").write_text("mine")
    model.export("out/")
    assert written().chat_template == TEMPLATES | {"default": "mine"}

    words(prefix="v").save_pretrained("out")
    model.export("out/")
    with pytest.raises(fxq.FxqError, match="which you have added or changed"):
        model.export("out/", tokenizer=words())
    assert written().get_vocab() == words(prefix="v").get_vocab()


def test_added_tokens_are_written_and_a_tokenizer_without_them_is_refused():
    model = published("base", tokenizer := words())
    tokenizer.add_tokens(["<start>", "<end>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = quantized(model)
    with pytest.warns(FolderWarning, match="resized to 102 tokens.*tokenizer="):
        model.export("out/")
    model.export("out/", tokenizer=tokenizer)
    for wrong, cause in ((words(), "resized to 102"), (words(103), "only 102 tokens"), ("base", "not a str")):
        with pytest.raises(fxq.FxqError, match=cause):
            model.export("out/", tokenizer=wrong)
    assert written().convert_tokens_to_ids("<end>") == 101


def test_a_tokenizer_with_more_tokens_than_the_model_is_left_out(monkeypatch):
    model = quantized(published("base", words(101)))
    with pytest.warns(FolderWarning, match="'w100' the id 100"):
        model.export("out/")
    assert not list(Path("out").glob("tokenizer*"))

    shutil.rmtree("base")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("It is no name on the Hub."))
    with pytest.warns(FolderWarning, match="no tokenizer"):
        model.export("out/")


def test_a_tuned_and_saved_model_gets_the_tokenizer_of_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (repository := tmp_path / "models--someone--model" / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("v1", "b" * 40), ("v2", "c" * 40)):
        published(repository.with_name("snapshots") / commit, words(prefix=revision))
        (repository / revision).write_text(commit)
    model = transformers.AutoModel.from_pretrained("someone/model", revision="v1")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight)
    quantized(model).save("saved.fxq")
    fxq.load("saved.fxq").export("out/")
    assert written().get_vocab() == words(prefix="v1").get_vocab()


def test_a_file_takes_no_tokenizer():
    with pytest.raises(fxq.FxqError, match="only a folder"):
        fxq.quantize(mlp(8, 8), noise(4, 8), effort="fast").export("model.onnx", tokenizer=words())
