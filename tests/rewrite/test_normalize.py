import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn

import fxq
from tests.networks import SHAPE, networks
from tests.support import Lambda, sqnr, types_of, uneven


def normalized(model, x, **options):
    graph = fxq.trace(model.eval(), x)
    report = fxq.normalize(graph, **options)
    graph.validate()
    assert sqnr(model(x), graph(x)) > 100
    return graph, report


@settings(max_examples=8)
@given(networks())
def test_keeps_outputs_and_is_idempotent(model):
    graph, _ = normalized(model, torch.randn(SHAPE))
    before = repr(graph)
    assert not fxq.normalize(graph).rewritten
    assert repr(graph) == before


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_batch_norm_and_bias_fold_into_any_convolution(kind, axes, groups):
    conv, norm = getattr(nn, f"{kind}{axes}d")(4, 8, 2, groups=groups, bias=False), getattr(nn, f"BatchNorm{axes}d")(8)
    model = Lambda(lambda m, x: m.norm(m.conv(x) + m.b), conv=conv, norm=uneven(norm), b=torch.randn(8, *[1] * axes))
    assert len(normalized(model, torch.randn(2, 4, *[3] * axes))[0].operations) == 1


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: x @ m.w + m.b,
        lambda m, x: torch.addmm(m.b, x, m.w, alpha=2, beta=3),
        lambda m, x: F.linear(x, m.w.t()),
    ],
)
def test_every_spelling_of_a_linear_layer_becomes_one(product):
    members = {"w": nn.Parameter(torch.randn(4, 6)), "b": torch.randn(6), "norm": uneven(nn.BatchNorm1d(6))}
    graph, _ = normalized(Lambda(lambda m, x: m.norm(product(m, x)), **members), torch.randn(3, 4))
    assert types_of(graph) == ["linear"]


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda x: F.relu6(x), ["clamp"]),
        (lambda x: F.hardtanh(x), ["clamp"]),
        (lambda x: x.clamp_min(0), ["relu"]),
        (lambda x: x.narrow(1, 1, 2), ["slice"]),
        (lambda x: torch.constant_pad_nd(x, [1, 1]), ["pad"]),
        (lambda x: x.type_as(torch.ones(1, dtype=torch.float64)), ["to"]),
        (lambda x: torch.ops.aten.upsample_nearest2d(x, [9, 9]), ["upsample_nearest2d"]),
        (lambda x: (F.dropout(x, training=False).clone()[:, :] + 0).float().sin(), ["sin"]),
    ],
)
def test_spellings_and_identities(function, types):
    assert types_of(normalized(Lambda(lambda m, x: function(x)), torch.randn(SHAPE))[0]) == types


def test_a_declined_fold_says_why_and_is_lowered_as_asked():
    model = Lambda(lambda m, x: m.norm(y := m.conv(x)) * y, conv=nn.Conv2d(4, 4, 1), norm=uneven(nn.BatchNorm2d(4)))
    graph, report = normalized(model, x := torch.randn(SHAPE))

    assert types_of(graph) == ["conv2d", "mul", "add", "mul"]
    assert "batch_norm_fusion at norm: the output of conv is also read elsewhere" in map(str, report.declined)
    assert types_of(normalized(model, x, batch_norm_as_conv=True)[0]) == ["conv2d", "conv2d", "mul"]


def test_a_shared_weight_is_split_only_where_a_fold_needs_it():
    members = {"conv": nn.Conv2d(4, 4, 1), "norm": uneven(nn.BatchNorm2d(4))}
    graph, _ = normalized(Lambda(lambda m, x: m.norm(m.conv(m.conv(m.conv(x)))), **members), torch.randn(SHAPE))
    first, second, folded = (op["weight"] for op in graph.operations.values())
    assert first == second != folded


def test_rules_are_switched_off_by_name():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), torch.randn(SHAPE)
    assert "batch_norm" in types_of(normalized(model, x, skip=["batch_norm_fusion", "batch_norm_lowering"])[0])
    with pytest.raises(fxq.FxqError, match=r"Valid: .*batch_norm_fusion"):
        normalized(model, x, skip=["bn"])


def test_a_rule_that_never_settles_is_stopped():
    again = fxq.Rule("again", fxq.Pattern("sin", "x"), lambda x: x.graph.add_operation("sin", [x]).output)
    with pytest.raises(fxq.FxqError, match="never settle"):
        normalized(Lambda(lambda m, x: x.sin()), torch.ones(2), rules=[again])
