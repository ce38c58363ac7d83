"""Empty batches, and tensors that are sparse or have no values."""

import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, sqnr

X = torch.linspace(-1, 1, 16).view(4, 4)


class Pair(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine, self.fc = combine, nn.Linear(4, 4)

    def forward(self, x, other):
        return self.combine(other, self.fc(x))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (X[:0], r"empty: 'input' has the shape \[0, 4\]"),
        (X.to("meta"), "'input' is on the meta device"),
        (X.to_sparse(), "'input' has the layout torch.sparse_coo.*to_dense"),
        (torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged), "'input' is a nested tensor"),
    ],
)
def test_such_a_batch_is_refused_wherever_it_stands(batch, message):
    for batches in ([batch, X], [X, batch]):
        with pytest.raises(fxq.FxqError, match=message):
            fxq.quantize(nn.Linear(4, 4), batches)


def test_a_later_argument_may_be_empty():
    model = Pair(lambda cache, new: torch.cat([cache, new]))
    assert sqnr(model(X, X), fxq.quantize(model, [(X, X[:0]), (X, X)])(X, X)) > 30


def test_a_part_may_be_called_with_no_rows():
    model = Lambda(lambda m, x: m.expert(x[x[:, 0] > 5]), expert=nn.Linear(4, 4))
    assert sqnr(model(X + 9), fxq.quantize(model, [X + 9, X], submodules=["expert"])(X + 9)) > 30


def test_sparse_tensors_may_stay_outside_the_parts():
    model, adjacency = Pair(torch.mm), torch.eye(4).to_sparse()
    assert sqnr(model(X, adjacency), fxq.quantize(model, [(X, adjacency)], submodules=["fc"])(X, adjacency)) > 30


def test_a_sparse_buffer_is_refused_only_if_it_is_read():
    members = {"fc": nn.Linear(4, 4), "adjacency": nn.Buffer(torch.eye(4).to_sparse())}
    fxq.trace(Lambda(lambda m, x: m.fc(x), **members), X)
    with pytest.raises(fxq.FxqError, match="'adjacency' has the layout"):
        fxq.trace(Lambda(lambda m, x: m.adjacency @ m.fc(x), **members), X)


def test_a_graph_without_values_is_not_saved(path):
    with pytest.raises(fxq.FxqError, match="meta device"):
        fxq.trace(nn.Linear(4, 4), X).to("meta").save(path)
