"""Folders against the float model, in onnxruntime-genai."""

import itertools

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as genai
import pytest
import torch

import fxq
from fxq._support.files import replacing_folder
from fxq._support.manifest import CHECKSUMS, LIST
from fxq.execution.batches import Batch
from fxq.execution.comparing import compare
from fxq.generative import attention
from fxq.ir.layers import all_layers
from fxq.passes.weight_tying import WeightTying
from tests.support import Lambda, node_types, sqnr, tiny_decoder

pytestmark = pytest.mark.filterwarnings("ignore:The folder has no tokenizer")
SLOW = pytest.mark.exhaustive
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}

# The family, its settings, and whether attention is fused, with its rotation.
FAMILIES = {
    "gemma2": ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"}, 1),
    "mixtral": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2}, 1),
    "gpt2": ("gpt2", {}, 0),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}, 1),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 32}}, 1),
    "qwen3": ("qwen3", {}, 1),
    "phi3": ("phi3", {}, 1),
    "gpt_neox": ("gpt_neox", {}, 0),
    "cohere": ("cohere", {}, 1),
    "opt": ("opt", {"ffn_dim": 64}, 0),
    "bloom": ("bloom", {}, None),
    "falcon": ("falcon", {}, 1),
    "granitemoe": ("granitemoe", {"num_local_experts": 2, "num_experts_per_tok": 2}, 1),
    "latent": ("deepseek_v3", {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "num_key_value_heads": 4}, None),
}
QUICK = ("gemma2",)


def prompts():
    return [{"input_ids": ids} for ids in torch.randint(3, 100, (4, 2, 20))]


def with_masks(batches):
    """Longer than the check on export takes."""
    return [{"input_ids": own["input_ids"].repeat(1, 2), "attention_mask": torch.ones(2, 40).long()} for own in batches]


def in_genai(folder, ids, prompt):
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(ids) + 1)
    generator, rows = genai.Generator(model, parameters), []
    for piece in [ids[:prompt], *ids[prompt:, None]]:
        generator.append_tokens(piece.numpy().astype(np.int32))
        rows.append(torch.tensor(generator.get_logits().reshape(-1)))
    return torch.stack(rows)


def in_runtime(folder, ids, mask, stops):
    """A batch, in steps that end at these columns, as transformers feeds it. Gives the last logits of each step."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    past = {
        value.name: np.zeros((len(ids), *(0 if isinstance(size, str) else size for size in value.shape[1:])), "float32")
        for value in session.get_inputs()
        if value.name.startswith("past")
    }
    positions, rows = (mask.cumsum(1) - 1).clamp(min=0), []
    for start, stop in itertools.pairwise([0, *stops]):
        given = {"input_ids": ids[:, start:stop], "attention_mask": mask[:, :stop]}
        given["position_ids"] = positions[:, start:stop]
        batch = {value.name: given[value.name].numpy() for value in session.get_inputs() if value.name in given}
        logits, *present = session.run(None, batch | past)
        past = dict(zip(past, present, strict=True))
        rows.append(torch.tensor(logits[:, -1]))
    return torch.stack(rows, 1)


def check_padding(model, folder, rows, stops):
    """Each row must give what its real tokens, marked x, give alone."""
    mask = torch.tensor([[sign == "x" for sign in row] for row in rows]).long()
    ids = torch.randint(3, 100, mask.shape)
    for tokens, is_real, actual in zip(ids, mask.bool(), in_runtime(folder, ids, mask, stops), strict=True):
        wanted = model(tokens[is_real][None]).logits[0, [is_real[:stop].sum() - 1 for stop in stops]]
        assert sqnr(wanted, actual) > 25


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=SLOW) for name in FAMILIES])
@pytest.mark.sampled(2)
def test_each_architecture_steps_through_its_cache(name, tmp_path):
    family, settings, rotates = FAMILIES[name]
    model, batches = tiny_decoder(family, **settings), prompts()
    fxq.quantize(model, with_masks(batches), scheme="w8", effort="fast").export(tmp_path)

    ids = batches[1]["input_ids"][0]
    assert sqnr(model(ids[None]).logits[0, 8:], in_genai(tmp_path, ids, 9)) > 25
    fused = [node for node in onnx.load(tmp_path / "model.onnx").graph.node if node.op_type == "GroupQueryAttention"]
    assert [onnx.helper.get_node_attr_value(node, "do_rotary") for node in fused] == (
        [] if rotates is None else [rotates]
    )
    check_padding(model, tmp_path, ["....xxxxxxxx", "xxxxxxxxxxxx", "xxxxx....xxx", ".xx..xxx.xxx"], [9, 10, 11, 12])
    check_padding(model, tmp_path, ["..xxx" + ".xxx.." + "x"], [5, 11, 12])


@SLOW
def test_a_model_whose_attention_fuses_only_in_part_takes_padding(tmp_path, monkeypatch):
    model, window = tiny_decoder("gemma2", num_hidden_layers=2, sliding_window=16), attention._window
    monkeypatch.setattr(attention, "_window", lambda mask, context: 16 if window(mask, context) == 16 else None)
    fxq.quantize(model, prompts(), scheme="w8", effort="fast").export(tmp_path)
    check_padding(model, tmp_path, ["...xxxxx", "xxxx..xx"], [6, 7, 8])


@pytest.mark.parametrize("is_raised", [False, True])
def test_split_units_and_a_smoothed_head_reach_the_folder_and_the_converted_model(is_raised, tmp_path):
    model, batches = tiny_decoder("gpt2", n_inner=768), prompts() + prompts()
    model.transformer.h[0].mlp.c_fc.weight.data[:, 5] *= 30
    model.transformer.wpe.weight.data /= 1000  # so that this table is the layer that stays quantized
    model.transformer.ln_f.weight.data[3] *= 40
    model.transformer.wte.weight.data[:, 3] /= 40

    def float_layers(graph):
        rounded = {layer.name for layer in all_layers(graph) if layer.weight_quantizer}
        return float(rounded.isdisjoint(["lm_head", "transformer.h.0.mlp.c_proj"]))

    budget = {"metric": float_layers, "max_drop": 0.5} if is_raised else {}
    (quantized := fxq.quantize(model, batches, **budget)).export(tmp_path)
    converted, ids = quantized.convert(), batches[1]["input_ids"][0]
    assert max(converted.transformer.h[0].mlp.c_proj.weight.shape) > 768
    wanted = model(ids[None]).logits[0]
    assert min(sqnr(wanted[8:], in_genai(tmp_path, ids, 9)), sqnr(wanted, converted(ids[None]).logits[0])) > 25


def test_a_model_without_an_end_token_does_not_stop(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")  # nor does a folder need a second trace
    model = tiny_decoder("llama", bos_token_id=None, eos_token_id=None, pad_token_id=None)
    with torch.no_grad():  # so that it says 0, after 5 and after 0
        model.model.embed_tokens.weight[[0, 5]] = model.lm_head.weight[0] = 4 * model.lm_head.weight[0]
    fxq.quantize(model, prompts(), scheme="w8", effort="fast").export(tmp_path)

    parameters = genai.GeneratorParams(loaded := genai.Model(str(tmp_path)))
    parameters.set_search_options(max_length=6)
    (generator := genai.Generator(loaded, parameters)).append_tokens([7, 5])
    while not generator.is_done():
        generator.generate_next_token()
    wanted = model.generate(torch.tensor([[7, 5]]), max_length=6)[0].tolist()
    assert generator.get_sequence(0).tolist() == wanted == [7, 5, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        ("w4", "standard"),
        ("w8a8", None),
        *(pytest.param(*own, marks=SLOW) for own in (("w4", None), ("w8a8-dynamic", "standard"))),
    ],
)
@pytest.mark.sampled(2)
def test_a_loaded_model_exports_with_its_table_once(scheme, format, tmp_path):
    model, batches = tiny_decoder("llama", tie_word_embeddings=True, vocab_size=4000), prompts()
    fxq.quantize(model, batches, scheme=scheme).save(tmp_path / "saved.fxq")
    (quantized := fxq.load(tmp_path / "saved.fxq")).export(f"{tmp_path}/out/", format=format)

    file, ids = tmp_path / "out" / "model.onnx", batches[0]["input_ids"][:1]
    wanted, simulated = (own(input_ids=ids).logits[0, 8:] for own in (model, quantized))
    assert sqnr(wanted, in_genai(file.parent, ids[0], 9)) > sqnr(wanted, simulated) - 1
    assert file.stat().st_size < 4000 * 64 * 1.7
    if format == "standard":
        onnx.checker.check_model(file, full_check=True)
        assert {node.domain for node in onnx.load(file).graph.node} == {""}
    else:
        assert node_types(file)["SimplifiedLayerNormalization"] == 3
    found = fxq.verify(quantized, file.parent, batches, samples=2)
    assert found and found.tokens_per_second > 0 and found.output_errors[0].kl < 0.05


def test_centred_blocks_are_written_without_zero_points_and_give_the_same_logits(tmp_path, monkeypatch):
    model, batches = tiny_decoder("llama", intermediate_size=80, vocab_size=4000), prompts()  # a short last block
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3] = 0
    (quantized := fxq.quantize(model, batches, scheme="w4")).export(f"{tmp_path}/centred/")
    monkeypatch.setattr("fxq.generative.compacting._drop_zero_points", lambda *_: None)
    quantized.export(f"{tmp_path}/plain/")

    centred, plain = (onnx.load(tmp_path / own / "model.onnx").graph for own in ("centred", "plain"))
    operands = [{len(node.input) for node in own.node if node.op_type == "MatMulNBits"} for own in (centred, plain)]
    assert operands == [{3}, {3, 4}]
    named = {own.value for note in centred.quantization_annotation for own in note.quant_parameter_tensor_names}
    assert named <= {own.name for own in centred.initializer} | {node.output[0] for node in centred.node}
    ids = batches[0]["input_ids"][0]
    assert sqnr(in_genai(tmp_path / "plain", ids, 9), in_genai(tmp_path / "centred", ids, 9)) > 45


def test_a_few_tokens_may_be_4_db_worse_by_chance_but_many_may_not():
    graph = fxq.trace(Lambda(lambda m, x: {"logits": x * 2}), torch.randn(2, 4, 100), dynamic_shapes={"x": [0, 1]})

    def is_worse(tokens):
        x, error = torch.randn(2, 1, tokens, 100)
        simulated, actual = (2 * (x + error * 10 ** (-db / 20)) for db in (38.7, 34.5))
        return compare(graph, lambda _: [actual], [Batch.of(graph, [x])], [[simulated]]).is_worse(48)

    assert not is_worse(13) and is_worse(500)


def test_a_wrong_folder_is_not_written_and_a_users_files_stay(tmp_path, monkeypatch):
    quantized, folder = fxq.quantize(tiny_decoder("llama"), prompts(), scheme="w8", effort="fast"), tmp_path / "out"
    with replacing_folder(folder) as scratch:
        (scratch / "model.onnx").write_text("earlier")
    (folder / "README.md").write_text("mine")

    monkeypatch.setattr("fxq.generative.attention._window", lambda mask, context: 2)
    with pytest.raises(fxq.FxqError, match="Stepped through its cache"):
        quantized.export(folder)
    assert (folder / "model.onnx").read_text() == "earlier"
    assert {file.name for file in folder.iterdir()} == {"README.md", "model.onnx", LIST, CHECKSUMS}


@pytest.mark.exhaustive
def test_a_table_takes_the_codes_of_its_smoothed_head(tmp_path):
    model, batches = tiny_decoder("llama", tie_word_embeddings=True, vocab_size=4000), prompts()
    with torch.no_grad():
        model.model.norm.weight[::16] *= 12
        model.lm_head.weight[:, ::16] /= 12
    quantized = fxq.quantize(model, batches, effort="fast", passes=["smoothquant"])
    assert WeightTying().apply(quantized.graph, [])
    quantized.export(f"{tmp_path}/out/")

    ids = batches[0]["input_ids"][:1]
    wanted, simulated = (own(input_ids=ids).logits[0, 8:] for own in (model, quantized))
    assert sqnr(wanted, in_genai(tmp_path / "out", ids[0], 9)) > sqnr(wanted, simulated) - 1.5 > 20
    assert (tmp_path / "out" / "model.onnx").stat().st_size < 4000 * 64 * 1.7


@pytest.mark.exhaustive
def test_scales_in_16_bits_are_right_without_the_runtimes_optimizations(tmp_path):
    model, batches = tiny_decoder("llama"), prompts()
    (quantized := fxq.quantize(model, batches, scheme="w4", effort="fast")).export(tmp_path)

    options, ids = onnxruntime.SessionOptions(), batches[0]["input_ids"][:1]
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(20)[None]}
    batch = {
        own.name: given[own.name] if own.name in given else torch.zeros(1, own.shape[1], 0, own.shape[3])
        for own in session.get_inputs()
    }
    [logits] = session.run(["logits"], {name: own.numpy() for name, own in batch.items()})
    assert sqnr(quantized(input_ids=ids).logits[:, -1:], torch.tensor(logits)) > 25


@SLOW
def test_padding_is_cut_off_before_a_folder_is_stepped_through(tmp_path):
    batches = with_masks(prompts())
    for batch in batches:
        batch["attention_mask"][:, 30:] = 0
    (quantized := fxq.quantize(tiny_decoder("llama"), batches, scheme="w8", effort="fast")).export(tmp_path)
    found = fxq.verify(quantized, tmp_path, batches, samples=2)
    assert found and found.output_errors[0].choices == 2 * 16
