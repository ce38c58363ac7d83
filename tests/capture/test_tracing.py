import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, images, types_of


def test_regions_are_flattened_and_writes_made_pure():
    def forward(m, x):
        with torch.no_grad():
            y = m.fc(x)
        with torch.autocast("cpu", enabled=False):
            y[:, :2].mul_(3)
        return y.relu_()

    model, x = Lambda(forward, fc=nn.Linear(4, 4)), torch.randn(3, 4)
    graph = fxq.trace(model, x)
    torch.testing.assert_close(graph(x), model(x))
    assert not [type for type in types_of(graph) if type.endswith("_") or "wrap" in type]


def test_a_branch_on_a_size_is_guarded():
    graph = fxq.trace(Lambda(lambda m, x: x * 2 if x.shape[0] > 4 else x), torch.ones(6, 2))
    assert graph(torch.ones(9, 2)).sum() == 36
    with pytest.raises(fxq.FxqError, match="batch"):
        graph(torch.ones(3, 2))


def test_a_fixed_axis_names_the_option_that_frees_it():
    model, [small], [large] = SmallResNet(), images(1), images(1, size=12)
    with pytest.raises(fxq.FxqError, match="dynamic_shapes"):
        fxq.trace(model, small)(large)
    torch.testing.assert_close(fxq.trace(model, small, dynamic_shapes={"image": [0, 2, 3]})(large), model(large))


def test_an_axis_that_the_model_fixes_is_reported():
    model = Lambda(lambda m, x: m.fc(x.view(4, 6)), fc=nn.Linear(6, 2))
    assert "fixes axis 0 of 'x' at 4" in fxq.quantize(model, [torch.randn(4, 6)]).summary()


def test_state_that_changes_between_calls_is_refused():
    model = Lambda(lambda m, x: x + m.count.add_(1), count=nn.Buffer(torch.zeros(1)))
    with pytest.raises(fxq.FxqError, match="updates 'count'"):
        fxq.trace(model, torch.ones(2, 2))
    assert model.count == 0
