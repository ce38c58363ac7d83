import copy

import peft
import pytest
import torch
import transformers

import fxq
from tests.support import small_bert, sqnr, tiny_decoder, tokens

SLOW = pytest.mark.exhaustive


def prompts():
    return [{"input_ids": ids} for ids in torch.randint(100, (4, 4, 12))]


def logits_while_generating(model, prompt):
    made = model.generate(prompt, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    return made.sequences[:, :-1], torch.stack(made.logits, 1).float()


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "w4"),
        ("gpt2", "w8a8"),
        *(
            pytest.param(family, scheme, marks=SLOW)
            for family in ("gemma2", "opt", "qwen3")
            for scheme in ("w8a8", "w8a8-dynamic", "w8")
        ),
    ],
)
def test_a_language_model_generates_with_its_cache_and_saves_at_its_size(family, scheme, path):
    model, batches = tiny_decoder(family, tie_word_embeddings=True), prompts()
    fxq.quantize(model, batches, scheme=scheme).save(path)
    converted = (quantized := fxq.load(path)).convert()

    assert type(converted) is type(model) and converted.config.vocab_size == 100
    ids, actual = logits_while_generating(converted, batches[0]["input_ids"][:1, :6])
    wanted, simulated = (variant(input_ids=ids).logits[:, -4:] for variant in (model, quantized))
    assert sqnr(wanted, actual) > sqnr(wanted, simulated) - 2

    converted.save(path)
    assert path.stat().st_size < 0.5 * sum(weight.nbytes for weight in model.parameters()) + 100_000
    for duplicate in (fxq.load(path), copy.deepcopy(converted)):
        assert type(duplicate) is type(model) and torch.equal(duplicate(ids).logits, converted(ids).logits)
    with pytest.raises(fxq.FxqError, match="random weights"):
        converted.save_pretrained(path.parent)


def test_a_saved_model_keeps_the_factors_that_smoothing_put_before_its_layers(path):
    model, batches = small_bert(), [tokens(8) for _ in range(4)]
    for block in model.encoder.layer:  # after a GELU, no weight can absorb the factors
        block.intermediate.dense.weight.data[::8] *= 100
        block.output.dense.weight.data[:, ::8] /= 100
    converted = fxq.quantize(model, batches, effort="fast", passes=["smoothquant"]).convert()
    assert any(name.endswith(".factors") for name in converted.state_dict())
    converted.save(path)
    assert fxq.load(path)(**batches[0])[0].equal(converted(**batches[0])[0])


@pytest.mark.filterwarnings("error:The converted model runs its captured graph")
@pytest.mark.parametrize("family", ["gpt2", "falcon"])  # the graph holds their weights rearranged
def test_a_model_keeps_its_code_when_a_budget_makes_layers_float(family):
    model, batches = tiny_decoder(family), prompts()
    quantized = fxq.quantize(model, batches, target="pytorch", scheme="w8", effort="fast", min_sqnr=46)
    assert any(op.type == "linear" and not op["weight"].quantizer for op in quantized.graph.operations.values())
    assert sqnr(model(**batches[0]).logits, quantized.convert()(**batches[0]).logits) > 40


def test_a_bfloat16_model_stays_one():
    model, batches = tiny_decoder("llama").bfloat16(), prompts()
    converted = fxq.quantize(model, batches, scheme="w8", effort="fast").convert()
    actual = converted(**batches[0]).logits
    assert actual.dtype == converted.dtype == torch.bfloat16 and sqnr(model(**batches[0]).logits, actual) > 25


def test_a_pipeline_takes_it():
    model = small_bert("BertForSequenceClassification")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "day"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    converted = fxq.quantize(model, [tokens(8) for _ in range(4)], effort="fast", scheme="w8a8-dynamic").convert()
    wanted, actual = (
        transformers.pipeline("text-classification", variant, tokenizer=tokenizer, device="cpu")("a fine day")[0]
        for variant in (model, converted)
    )
    assert actual["label"] == wanted["label"] and actual["score"] == pytest.approx(wanted["score"], abs=0.03)


def test_a_convolutional_one_keeps_its_class_around_the_graph(path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    model, batches = transformers.ResNetForImageClassification(config).eval(), list(torch.randn(4, 4, 3, 16, 16))
    (quantized := fxq.quantize(model, batches, effort="fast")).convert().save(path)
    converted = fxq.load(path)
    assert type(converted) is type(model) and converted.device.type == "cpu"
    assert sqnr(quantized(batches[0]).logits, converted(pixel_values=batches[0]).logits) > 45


class WithClosure(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(32, 32)
        self.activated = lambda x: self.layer(x).relu()

    def forward(self, x):
        return self.activated(x)


def test_a_closure_of_the_model_reaches_its_integer_layer():
    model, x = WithClosure(transformers.BertConfig()).eval(), torch.randn(8, 32)
    converted = fxq.quantize(model, [x], scheme="w8", effort="fast").convert()
    assert sqnr(model(x), converted.activated(x)) > 30


@pytest.mark.exhaustive
def test_a_peft_model_quantizes_as_the_merged_one():
    adapted = peft.get_peft_model(tiny_decoder("llama"), peft.LoraConfig(r=4, init_lora_weights=False)).eval()
    batches, before = prompts(), copy.deepcopy(adapted.state_dict())
    first = fxq.quantize(adapted, batches, scheme="w8", effort="fast")
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)
    second = fxq.quantize(adapted.merge_and_unload(), batches, scheme="w8", effort="fast")
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert isinstance(first.convert(), transformers.LlamaForCausalLM)


def test_a_partly_quantized_model_refuses_save_pretrained(tmp_path):
    model, batch = small_bert(), tokens(8)
    partly = fxq.quantize(model, [batch], submodules=["pooler"], effort="fast")
    for variant in (partly.model, partly.convert()):
        assert sqnr(model(**batch).pooler_output, variant(**batch).pooler_output) > 25
        with pytest.raises(fxq.FxqError, match="random weights"):
            variant.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
