"""What `prepare_qat` returns goes where the user's model went. The oracle is their float model."""

import importlib
import io
import pickle
import sys
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, images, mlp, noise, sqnr, tiny_decoder

QUICK = {"scheme": "w8", "effort": "fast"}


def stepped(trainable, *args, **kwargs):
    optimizer = torch.optim.Adam([weight for weight in trainable.parameters() if weight.requires_grad], 0.01)
    result = trainable(*args, **kwargs)
    getattr(result, "logits", result).square().mean().backward()
    optimizer.step()
    return trainable.eval()


def test_attributes_and_methods_are_the_models():
    model, ids = tiny_decoder("llama"), torch.randint(3, 100, (4, 8))
    trainable = fxq.prepare_qat(model, [ids], **QUICK).eval()
    trainable.generation_config = transformers.GenerationConfig(max_new_tokens=1, output_logits=True)
    made = trainable.generate(ids, return_dict_in_generate=True)
    assert made.sequences.shape == (4, 9) and 25 < sqnr(model(ids).logits[:, -1], made.logits[0]) < 60
    assert trainable.get_input_embeddings() is trainable.model.model.embed_tokens
    assert not hasattr(trainable, "nothing") and model.generation_config.max_new_tokens is None


def test_a_pickled_model_trains_on_alike_and_converts_to_its_class():
    model, batches = SmallResNet(), images()
    trainable = fxq.prepare_qat(model, batches, effort="fast")
    torch.save(trainable, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert stepped(twin, batches[0])(batches[1]).equal(stepped(trainable, batches[0])(batches[1]))

    twin.load_state_dict(fxq.prepare_qat(model, batches, effort="fast", scheme="w4a8").state_dict())
    converted = pickle.loads(pickle.dumps(stepped(twin, batches[0]).convert()))
    assert type(converted) is SmallResNet and sqnr(twin(batches[1]), converted(batches[1])) > 45
    assert sqnr(twin.stem(batches[1]), converted.stem(batches[1])) > 30


SOURCE = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight)
"""


def test_a_pickle_follows_its_code_when_that_moves(tmp_path, monkeypatch):
    def imported(folder, source):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "moving.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        monkeypatch.delitem(sys.modules, "moving", raising=False)
        return importlib.import_module("moving")

    model, batches = imported("first", SOURCE).Net(8, 8), noise(8, 8)
    trainable = fxq.prepare_qat(model, batches, scheme="w4a4", effort="fast").eval()
    pickled = pickle.dumps(trainable)
    imported("second", "\n\n" + SOURCE)
    assert pickle.loads(pickled)(batches[0]).equal(trainable(batches[0]))
    imported("third", SOURCE.replace("(x,", "(2 * x,"))
    with pytest.raises(fxq.FxqError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("task", "added"),
    [
        ("CAUSAL_LM", "before"),
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in [(None, "before"), ("CAUSAL_LM", "after")]),
    ],
)
@pytest.mark.filterwarnings("ignore::fxq.errors.FolderWarning")
def test_lora_on_a_causal_model_reaches_a_folder_and_converts(task, added, tmp_path):
    model, ids = tiny_decoder("llama", tie_word_embeddings=True), torch.randint(3, 100, (4, 8))
    config, before = peft.LoraConfig(r=2, target_modules="all-linear", task_type=task), model(ids).logits
    if added == "before":
        trainable = fxq.prepare_qat(peft.get_peft_model(model, config), [ids], **QUICK)
    else:
        peft.get_peft_model((trainable := fxq.prepare_qat(model, [ids], **QUICK)).model, config)
    trained = stepped(trainable.train(), ids)(ids).logits

    trainable.export(f"{tmp_path}/tuned/")  # which steps through it, beside the simulation
    converted = trainable.convert()
    assert (tmp_path / "tuned/genai_config.json").exists() and type(converted) is type(model)
    assert sqnr(trained, converted(ids).logits) > 35 and sqnr(trained, before) < 20


def test_an_encoder_decoder_takes_batches_that_have_only_labels():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(3, 64, (4, 8))
    batch = {"input_ids": ids, "labels": ids[:, :5].where(torch.arange(5) < 4, -100)}
    trainable = fxq.prepare_qat(model, [batch], **QUICK).eval()
    assert 25 < sqnr(model(**batch).logits, trainable(**batch).logits) < 70


def test_what_export_will_refuse_is_told_before_training(rehearsing):
    with warnings.catch_warnings(action="error"):
        fxq.prepare_qat(mlp(8, 8), noise(16, 8), effort="fast")
    with pytest.warns(UserWarning, match="export will refuse.*zeta"):
        fxq.prepare_qat(
            Lambda(lambda m, x: torch.special.zeta(m.a(x).abs() + 2, 1), a=nn.Linear(8, 8)), noise(16, 8), effort="fast"
        )
