import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, check_export, noise, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


def pooled_encoder(**settings):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1, **settings)
    return Lambda(lambda m, x: m.encoder(x, src_key_padding_mask=x[..., 0] == 0).mean(1), encoder=encoder)


def padded(x):
    return x * (torch.arange(x.shape[1]) < torch.randint(2, x.shape[1], (len(x), 1)))[..., None]


@pytest.mark.parametrize(
    "settings", [{"norm": nn.Linear(16, 16)}, {"mask_check": False}, {"enable_nested_tensor": False}]
)
@pytest.mark.sampled(3)
@torch.no_grad()
def test_the_graph_is_the_function_that_runs_without_gradients(settings):
    model, x = pooled_encoder(**settings), padded(torch.randn(4, 6, 16))
    graph = fxq.trace(model, x)
    for batch in (x, x.flip(1), padded(torch.randn(3, 9, 16))):
        torch.testing.assert_close(graph(batch), model(batch))


@pytest.mark.exhaustive
def test_a_trainable_model_and_its_file_compute_that_function_too(path):
    model, batches = pooled_encoder(), [padded(x) for x in noise(8, 6, 16)]
    trainable = fxq.prepare_qat(model, batches, effort="fast").eval()
    check_export(model, trainable, path, batches[0])
    with torch.no_grad():
        assert sqnr(model(batches[0]), trainable(batches[0])) > 25
