"""The model's own code, given the tensors of a checkpoint, computes what the quantized graph does."""

import copy

import pytest
import torch

import fxq
from fxq.checkpoints.backend import CheckpointBackend
from fxq.planning.schemes import named_scheme
from tests.support import tiny_decoder

pytestmark = pytest.mark.filterwarnings("ignore::fxq.errors.AccuracyWarning")


class Plain(CheckpointBackend):
    """Its file holds the dequantized tensors."""

    name = "plain"
    kernels = (
        fxq.Kernel(
            "weights", fxq.Pattern(("linear", "embedding")), schemes=[*map(named_scheme, ("w4", "w8"))], output="float"
        ),
        fxq.Kernel.FLOAT,
    )

    def __init__(self, model):
        self.model = copy.deepcopy(model)

    def write(self, graph, path, *, _skeleton):
        checkpoint = self._checkpoint(graph, _skeleton)
        state = {name: tensor.values() for name, tensor in checkpoint.tensors.items()}
        torch.save(state | {name: state[first] for name, first in checkpoint.tied.items()}, path)

    def open(self, path):
        self.model.load_state_dict(torch.load(path))
        return lambda inputs: [self.model(*inputs).logits.detach()]


FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "granite": {"residual_multiplier": 0.3, "embedding_multiplier": 2.0, "logits_scaling": 4.0},
    "gemma3_text": {},
    "phi3": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
}


def decoder(family):
    """With uneven columns, so that the passes have something to do."""
    model = tiny_decoder(family, **FAMILIES[family])
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        matrix.data *= (torch.randn(matrix.shape[1]) / 2).exp()
    return model


def assert_holds_it(quantized, backend, path):
    quantized.export(path)
    ids = torch.randint(100, (2, 12))
    torch.testing.assert_close(backend.open(path)([ids])[0], quantized(ids).logits, atol=2e-3, rtol=0)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_pass_folds(family, tmp_path):
    model = decoder(family)
    quantized = fxq.quantize(model, list(torch.randint(100, (4, 4, 32))), target=(backend := Plain(model)), scheme="w4")
    assert_holds_it(quantized, backend, tmp_path / "model.pt")


@pytest.mark.exhaustive
def test_a_trained_model_is_held(tmp_path):
    model, batches = decoder("granite"), list(torch.randint(100, (2, 4, 16)))
    trainable = fxq.prepare_qat(model, batches, target=(backend := Plain(model)), scheme="w4")
    trainable(batches[0]).logits.square().mean().backward()
    torch.optim.SGD(trainable.parameters(), lr=0.1).step()
    assert_holds_it(trainable.eval(), backend, tmp_path / "model.pt")


def test_another_model_is_refused_before_a_batch_is_read():
    model, batches = torch.nn.Linear(32, 32), iter([torch.randn(4, 32)])
    with pytest.raises(fxq.FxqError, match="causal language model of transformers, and Linear is none"):
        fxq.quantize(model, batches, target=Plain(model))
    assert next(batches, None) is not None


@pytest.mark.exhaustive
def test_what_was_folded_for_another_target_is_refused(tmp_path):
    model = decoder("granite")
    quantized = fxq.quantize(model, [torch.randint(100, (2, 8))], scheme="w8", effort="fast")
    quantized.target = Plain(model)
    with pytest.raises(fxq.FxqError, match=r"a constant is folded into model\.layers\.0\.self_attn\.o_proj"):
        quantized.export(tmp_path / "model.pt")
