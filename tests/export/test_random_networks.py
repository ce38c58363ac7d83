"""Seeded random networks, quantized, and run in ONNX Runtime at the example's size and at another."""

import random

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import Lambda, noise, run, sqnr, uneven

WIDTH = 8
QUICK_SEEDS, SEEDS = 3, 60


def function(call):
    return Lambda(lambda m, x: call(x))


def convolution(pick, rank):
    return getattr(nn, f"Conv{rank}d")(
        WIDTH,
        WIDTH,
        pick([1, 2, 3]),
        padding=pick([1, "same"]),
        groups=pick([1, 2, WIDTH]),
        bias=pick([True, False]),
        padding_mode=pick(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )


def activation(pick, rank):
    clamps = [nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-1, 0.75), function(lambda x: x.clamp(1e-6, 1))]
    smooth = [nn.LogSigmoid(), nn.SiLU(), nn.GELU(), nn.Hardswish(), nn.PReLU(WIDTH), nn.Softplus(), nn.LeakyReLU()]
    return pick([*clamps, *smooth, function(lambda x: torch.logaddexp(x, -2 * x))])


def pool(pick, rank):
    kernel = pick([2, 3])
    settings = {
        "kernel_size": kernel,
        "stride": pick([1, 2, 3]),
        "padding": pick([0, 1]),
        "ceil_mode": pick([True, False]),
    }
    divisor = {"divisor_override": pick([None, 1])} if rank > 1 else {}
    return pick([
        getattr(nn, f"MaxPool{rank}d")(**settings),
        getattr(nn, f"AvgPool{rank}d")(**settings, **divisor, count_include_pad=pick([True, False])),
        getattr(nn, f"Adaptive{pick(['Avg', 'Max'])}Pool{rank}d")(pick([3, 4])),
    ])  # fmt: skip


def norm(pick, rank):
    batch, instance = (getattr(nn, f"{kind}Norm{rank}d")(WIDTH) for kind in ("Batch", "Instance"))
    return pick([uneven(batch), instance, nn.GroupNorm(2, WIDTH)])


def branches(pick, rank):
    join = pick([torch.add, torch.maximum, lambda x, y: x * y.sigmoid(), lambda x, y: torch.cat([x, y], 1)[:, ::2]])
    return Lambda(lambda m, x: join(x, m.side(x)), side=getattr(nn, f"Conv{rank}d")(WIDTH, WIDTH, 1))


def enlargement(pick, rank):
    mode = pick(["nearest", ("linear", "bilinear", "trilinear")[rank - 1]])
    transposed = getattr(nn, f"ConvTranspose{rank}d")(WIDTH, WIDTH, 2, 2, bias=pick([True, False]))
    return pick([nn.Upsample(scale_factor=2, mode=mode), transposed])


def over_positions(pick, rank):
    layer = pick([nn.RNN, nn.GRU, nn.LSTM])(WIDTH, WIDTH, batch_first=True)
    return pick([
        Lambda(lambda m, x: m.layer(x.flatten(2).mT)[0].mT.reshape(x.shape), layer=layer),
        Lambda(lambda m, x: F.gelu(m.layer(x.movedim(1, -1))).movedim(-1, 1), layer=nn.Linear(WIDTH, WIDTH)),
    ])  # fmt: skip


def network(pick, rank):
    kinds = [convolution, convolution, activation, activation, norm, branches, enlargement, over_positions]
    layers = [pick(kinds)(pick, rank) for _ in range(4)]
    layers.insert(pick(range(5)), pool(pick, rank))  # only one, so that some positions remain
    pointwise = getattr(nn, f"Conv{rank}d")
    return nn.Sequential(pointwise(3, WIDTH, 1), *layers, pointwise(WIDTH, 4, 1)).eval()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed < QUICK_SEEDS else pytest.mark.exhaustive) for seed in range(SEEDS)]
)
def test_the_file_is_the_simulation(seed, path):
    torch.manual_seed(seed)
    pick, rank, is_dynamic = random.Random(seed).choice, 1 + seed % 3, seed % 2 == 0
    model, batches = network(pick, rank), noise(4, 3, *[9] * rank, count=2)
    axes = {"input": [0, *range(2, 2 + rank)] if is_dynamic else [0]}
    quantized = fxq.quantize(model, batches, dynamic_shapes=axes, effort="fast")
    quantized.export(path)
    onnx.checker.check_model(path, full_check=True)
    for x in (batches[0], torch.randn(2, 3, *[11 if is_dynamic else 9] * rank)):
        simulated = sqnr(model(x), quantized(x))
        assert sqnr(quantized(x), run(path, x, optimize=False)) >= simulated + 10, model
        # The optimizer merges quantizers that follow each other, which rounds differently.
        assert sqnr(model(x), run(path, x)) >= max(15, simulated - 2), model
