"""Small random networks. `pick` chooses from a list, and `rank` is the number of axes after the channels."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Lambda, uneven

WIDTH = 8
TOKENS = 20


def function(call):
    return Lambda(lambda m, x: call(x))


def channels_last(layer):
    return Lambda(lambda m, x: m.layer(x.movedim(1, -1)).movedim(-1, 1), layer=layer)


def pointwise(rank, inputs=WIDTH, outputs=WIDTH):
    return getattr(nn, f"Conv{rank}d")(inputs, outputs, 1)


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
    return pick([uneven(batch), instance, nn.GroupNorm(2, WIDTH), channels_last(nn.RMSNorm(WIDTH))])


def branches(pick, rank):
    join = pick([torch.add, torch.maximum, lambda x, y: x * y.sigmoid(), lambda x, y: torch.cat([x, y], 1)[:, ::2]])
    return Lambda(lambda m, x: join(x, m.side(x)), side=pointwise(rank))


def enlargement(pick, rank):
    mode = pick(["nearest", ("linear", "bilinear", "trilinear")[rank - 1]])
    transposed = getattr(nn, f"ConvTranspose{rank}d")(WIDTH, WIDTH, 2, 2, bias=pick([True, False]))
    return pick([nn.Upsample(scale_factor=2, mode=mode), transposed])


def over_positions(pick, rank):
    layer = pick([nn.RNN, nn.GRU, nn.LSTM])(WIDTH, WIDTH, batch_first=True)
    encoder = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, norm_first=pick([True, False]))
    return pick([
        Lambda(lambda m, x: m.layer(x.flatten(2).mT)[0].mT.reshape(x.shape), layer=layer),
        Lambda(lambda m, x: m.layer(x.flatten(2).mT).mT.reshape(x.shape), layer=encoder),
        channels_last(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())),
    ])  # fmt: skip


def shared(pick, rank):
    forward = pick([
        lambda m, x: m.layer(m.layer(x).relu()),
        lambda m, x: m.layer(x) - 0.2 * m.layer(3 * x.tanh()),
        lambda m, x: (m.layer(x).relu().movedim(1, -1) @ m.layer.weight.flatten(1)).movedim(-1, 1),
        lambda m, x: m.layer(x) / m.layer.weight.abs().amax(),
    ])  # fmt: skip
    return Lambda(forward, layer=pointwise(rank))


def in_place(pick, rank):
    change = pick([
        lambda y, x: y.add_(x, alpha=0.5).relu_(),
        lambda y, x: y[:, 1:].add_(x[:, :-1]),
        lambda y, x: y[:, ::2].sigmoid_(),
        lambda y, x: y[:, :1].zero_(),
        lambda y, x: y.masked_fill_(y < 0, 0),
    ])  # fmt: skip

    def forward(m, x):
        change(result := m.layer(x), x)
        return result

    return Lambda(forward, layer=pointwise(rank))


def broadcast(pick, rank):
    forward = pick([
        lambda m, x: m.layer(x) * m.gains,
        lambda m, x: m.gains - m.layer(x) / 3,
        lambda m, x: x * F.hardsigmoid(m.layer(x.mean(tuple(range(2, 2 + rank)), True))),
        lambda m, x: x * m.layer(x)[:, :1].sigmoid(),
    ])  # fmt: skip
    gains = (torch.rand(WIDTH) + 0.5) * torch.randn(WIDTH).sign()
    return Lambda(forward, layer=pointwise(rank), gains=nn.Parameter(gains.view(-1, *[1] * rank)))


class Network(nn.Module):
    """Takes three channels and a token for each position. Its second output comes from the middle."""

    def __init__(self, pick, rank):
        super().__init__()
        kinds = [convolution, activation] * 2
        kinds += [norm, branches, enlargement, over_positions, shared, in_place, broadcast]
        layers = [pick(kinds)(pick, rank) for _ in range(5)]
        layers.insert(pick(range(6)), pool(pick, rank))  # only one, so that some positions remain
        self.stem, self.table = pointwise(rank, inputs=3), nn.Embedding(TOKENS, WIDTH)
        self.front, self.back = nn.Sequential(*layers[:3]), nn.Sequential(*layers[3:], pointwise(rank, outputs=4))
        self.side = pick([nn.Identity(), nn.Softmax(1), pointwise(rank, outputs=5)])
        for layer in self.modules():  # as if trained, so that signals do not fade
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                layer.weight.data *= 2
        self.eval()

    def forward(self, x, tokens):
        middle = self.front(self.stem(x) + self.table(tokens).movedim(-1, 1))
        return self.back(middle), self.side(middle)


def batch(size, *positions):
    return torch.randn(size, 3, *positions), torch.randint(TOKENS, (size, *positions))
