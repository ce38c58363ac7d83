"""Which entries of a batch reach the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import small_bert, sqnr, tokens

X, CLASSES, TARGETS = torch.randn(8, 6), torch.arange(8) % 3, torch.randn(8, 3)


class WithOption(nn.Linear):
    def __init__(self, use):
        super().__init__(6, 3)
        self.use = use

    def forward(self, x, y=None, labels=None):
        extra, found = labels if y is None else y, super().forward(x)
        return found if extra is None else self.use(found, extra)


@pytest.mark.parametrize(
    ("use", "batch"),
    [
        (torch.mul, (X, CLASSES)),
        (F.mse_loss, (X, TARGETS)),
        (F.mse_loss, {"x": X, "y": TARGETS}),
        (lambda found, y: {"loss": F.cross_entropy(found, y), "logits": found}, (X[:1], CLASSES[:1])),
        (lambda found, _: found, (X, TARGETS)),
        (F.cross_entropy, {"x": X, "labels": CLASSES}),
        (lambda found, _: found, {"x": X, "labels": ["cat"] * 8}),
        (torch.mul, (X, ["cat.jpg"] * 8)),
    ],
    ids=[
        "cannot take it",
        "loss",
        "named loss",
        "loss beside logits",
        "unread",
        "called labels",
        "words",
        "file names",
    ],
)
def test_a_label_is_dropped_by_the_model_and_by_its_graph(use, batch):
    graph = fxq.trace(model := WithOption(use), batch)
    assert graph(X).equal(model(X))
    assert list(fxq.quantize(graph, [batch], effort="fast").graph.inputs) == ["x"]


@pytest.mark.parametrize(
    ("use", "batch"),
    [
        (lambda found, speaker: found + speaker[:, None], (X, CLASSES)),
        (torch.add, (X, TARGETS)),
        (lambda found, y: F.cross_entropy(found, y, reduction="none"), (X, CLASSES)),
        (lambda found, y: found - F.one_hot(y, 3), {"x": X, "labels": CLASSES}),
    ],
    ids=["speaker", "residual", "loss of each sample", "margin"],
)
def test_an_entry_that_may_be_either_is_refused_until_the_user_tells(use, batch):
    with pytest.raises(fxq.FxqError, match=r"'(y|labels)'.*inputs="):
        fxq.quantize(model := WithOption(use), [batch])
    graph = fxq.trace(model, batch, inputs=lambda batch: batch)
    args, kwargs = ((), batch) if isinstance(batch, dict) else (batch, {})
    assert graph(*args, **kwargs).equal(model(*args, **kwargs))


@pytest.mark.parametrize("batch", [{"x": X, "y": TARGETS}, (X, torch.randn(8, 3, 5))])
def test_an_entry_is_an_input_if_it_is_named_so_or_unlike_any_label(batch):
    model = WithOption(lambda found, y: found + y.reshape(y.shape[0], 3, -1).sum(2))
    assert list(fxq.trace(model, batch).inputs) == ["x", "y"]


def test_several_labels_add_to_one_loss():
    class TwoHeads(nn.Linear):
        def forward(self, x, gain=None, first=None, second=None):
            found = super().forward(x) * (1 if gain is None else gain)
            losses = [F.mse_loss(found, target) for target in (first, second) if target is not None]
            return sum(losses) if losses else found

    batch = {"x": X, "gain": TARGETS, "first": TARGETS, "second": TARGETS}
    assert list(fxq.trace(TwoHeads(6, 3), batch).inputs) == ["x", "gain"]


def test_an_unknown_key_is_a_label_only_if_no_parameter_is_free():
    assert list(fxq.trace(nn.Linear(6, 3), {"input": X, "class": CLASSES}).inputs) == ["input"]
    with pytest.raises(fxq.FxqError, match=r"cannot take 'gain'.*inputs="):
        fxq.trace(WithOption(torch.mul), {"x": X, "gain": TARGETS})


def test_a_part_keeps_every_argument_that_its_model_passes():
    class Whole(nn.Module):
        def forward(self, x, y):
            return self.part(x, labels=y)

    (model := Whole()).part = WithOption(F.mse_loss)
    assert (
        sqnr(model(X, TARGETS), fxq.quantize(model, [(X, TARGETS)], submodules=["part"], effort="fast")(X, TARGETS))
        > 30
    )


@pytest.mark.exhaustive
def test_a_transformer_keeps_its_mask_and_drops_the_answers():
    model, batch = small_bert("BertForQuestionAnswering"), tokens(6)
    answers = dict.fromkeys(["start_positions", "end_positions"], torch.arange(4))
    for given in (batch | answers, tuple(batch.values())):
        assert list(fxq.trace(model, given).inputs) == ["input_ids", "attention_mask"]


def test_a_model_that_takes_a_dict_gets_the_whole_mapping():
    class Encoder(nn.Linear):
        def forward(self, features: dict[str, torch.Tensor]):
            return super().forward(features["x"]) * features["mask"]

    model, batches = Encoder(16, 8), [{"x": x, "mask": x[:, :1].sign()} for x in torch.randn(4, 8, 16)]
    for given in (batches, [{"features": batch} for batch in batches]):
        assert sqnr(model(batches[0]), fxq.quantize(model, given, effort="fast")(batches[0])) > 30
