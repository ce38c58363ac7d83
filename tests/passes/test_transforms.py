import pytest
import torch
from torch import nn

import fxq
from fxq.api.recipe import Recipe
from fxq.ir.plan import Transform
from fxq.planning.insertion import without_quantizers
from tests.support import check_export, images, noise, sqnr, types_of

UNITS = torch.logspace(-2, 4, 8)


def in_units(first, shape, offset):
    """A model whose first layer evens out channels of unlike size and offset, and its batches."""
    along = (-1, *[1] * (len(shape) - 1))
    first.weight.data /= UNITS.view(along)
    first.bias.data -= offset * (first.weight * UNITS.view(along)).flatten(1).sum(1)
    batches = [(x + offset) * UNITS.view(along) for x in noise(16, *shape, count=9)]
    return nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.LazyLinear(4)), batches


@pytest.mark.parametrize(
    ("first", "shape", "offset"),
    [
        (lambda: nn.Linear(8, 16), (8,), 100),
        (lambda: nn.Conv1d(8, 16, 3), (8, 6), 100),
        (lambda: nn.Conv2d(8, 16, 3, padding=1), (8, 3, 3), 0),
    ],
)
def test_input_channels_in_unlike_units_get_scales_of_their_own(first, shape, offset, path):
    model, [unseen, *seen] = in_units(first(), shape, offset)
    wanted, quantized = model(unseen), fxq.quantize(model, seen)
    assert sqnr(wanted, quantized(unseen)) > 28
    assert sqnr(wanted, without_quantizers(quantized.graph)(unseen)) > 70
    check_export(model, quantized, path, unseen, least_db=28)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_pictures_go_straight_to_their_quantizer(target):
    pictures = [batch.sigmoid() for batch in images(8)]
    graph = fxq.quantize(nn.Conv2d(3, 8, 4, stride=4), pictures, target=target).graph
    assert set(types_of(graph)) == {"quantize", "conv2d"}


def test_the_plan_keeps_the_transforms_through_edits_files_and_a_new_placement(path):
    model, batches = in_units(nn.Linear(8, 16), (8,), 100)
    model(batches[0])
    quantized = fxq.quantize(model, batches)
    graph, recorded = quantized.graph, quantized.graph.plan.transforms
    inserted = {graph.operations[name].type: found for name, found in recorded.items() if found.inserted}
    assert inserted == {"sub": Transform(("shift",), "before"), "mul": Transform(("scale",), "before")}
    assert set(graph.plan["_0_linear"].transform.kinds) == {"shift", "scale"}

    quantized.save(path)
    Recipe().planner.place(placed := without_quantizers(graph), {})
    graph.insert_after(graph.outputs["output"], "neg")
    assert fxq.load(path).graph.plan.transforms == placed.plan.transforms == graph.plan.transforms == recorded
