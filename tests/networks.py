"""Randomly built networks, for property tests."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from tests.support import Lambda, uneven

SHAPE = (2, 4, 6, 6)


def _parameter(*shape):
    return nn.Parameter(torch.randn(shape) * 0.4)


# Each keeps the shape of its input.
PIECES = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "grouped": lambda: nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    "linear": lambda: nn.Linear(6, 6),
    "matmul": lambda: Lambda(lambda m, x: x @ m.w, w=_parameter(6, 6)),
    "norm": lambda: uneven(nn.BatchNorm2d(4)),
    "channel addend": lambda: Lambda(lambda m, x: torch.add(x, m.b, alpha=2), b=_parameter(4, 1, 1)),
    "width addend": lambda: Lambda(lambda m, x: m.b - x, b=_parameter(6)),
    "scale": lambda: Lambda(lambda m, x: m.g * x, g=_parameter(1, 4, 1, 1)),
    "relu in place": lambda: Lambda(lambda m, x: (x * 1).relu_()),
    "relu6": nn.ReLU6,
    "dropout": nn.Dropout,
    "skip": lambda: Lambda(lambda m, x: x + m.inner(x), inner=uneven(nn.BatchNorm2d(4))),
    "twice": lambda: Lambda(lambda m, x: m.b(m.a(m.a(x))), a=nn.Conv2d(4, 4, 1), b=uneven(nn.BatchNorm2d(4))),
    "halves": lambda: Lambda(lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1)),
    "pad and cut": lambda: Lambda(lambda m, x: F.pad(x, (1, 0)).narrow(3, 0, 6).double().float()),
}  # fmt: skip


@st.composite
def networks(draw):
    names = draw(st.lists(st.sampled_from(sorted(PIECES)), min_size=2, max_size=9))
    torch.manual_seed(draw(st.integers(0, 1000)))
    return nn.Sequential(PIECES["conv"](), *(PIECES[name]() for name in names)).eval()
