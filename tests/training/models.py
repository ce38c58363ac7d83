"""Tiny models that meet every kind of kernel. Checkpoints in tests/saved depend on their layers and their names."""

import gzip
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fxq


class Cnn(nn.Module):
    """ncnn declines its groups of 8 outputs, and its second BatchNorm cannot fold."""

    def __init__(self, *, folds=True):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.norm = nn.Identity() if folds else nn.BatchNorm2d(4)
        self.grouped, self.back, self.head = nn.Conv2d(4, 16, 1, groups=2), nn.Conv2d(16, 4, 1), nn.Linear(4, 3)

    def forward(self, image):
        x = self.stem(image)
        x = x + self.back(self.grouped(self.norm(x).relu()).sigmoid())
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        return x + self.out(F.gelu(F.scaled_dot_product_attention(query, key, value).squeeze(1)))


class Vit(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, width, 2, 2), nn.Parameter(torch.zeros(4, width))
        self.block, self.head = Block(width), nn.Linear(width, 3)

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.block(x).mean(1)).softmax(-1)


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.table, self.block, self.head = nn.Embedding(8, width), Block(width), nn.Linear(width, 8, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.block(self.table(ids)))


def odd():
    """TensorRT has no INT4 for its layer with three outputs."""
    return nn.Sequential(nn.Linear(2, 64), nn.Linear(64, 3), nn.Linear(3, 2))


def deep():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.Tanh())))


# The model and the options of each checkpoint in tests/saved/trained_without_plan.safetensors.gz.
SAVED = {
    "patches": (Vit, {"effort": "balanced"}),
    "tied": (Tied, {}),
    "openvino": (Cnn, {"target": "openvino"}),
    "tensorrt": (odd, {"target": "tensorrt", "scheme": "w4"}),
    "qnn": (Vit, {"target": "qnn"}),
    "qnn-int": (Cnn, {"target": "qnn-int"}),
    "ncnn": (Cnn, {"target": "ncnn"}),
    "power-of-two": (Cnn, {"target": "power-of-two"}),
    "parts": (deep, {"scheme": "w4a4", "submodules": ["0", "2", "4"]}),
    "budget": (deep, {"scheme": "w3a4", "min_sqnr": 36}),
}


def saved(name, case):
    data = (Path(__file__).parents[1] / "saved" / name).read_bytes()
    tensors = safetensors.torch.load(gzip.decompress(data) if name.endswith(".gz") else data)
    return {key.removeprefix(f"{case}/"): value for key, value in tensors.items() if key.startswith(f"{case}/")}


def prepared(make, seed=0, **options):
    """With its batches."""
    torch.manual_seed(seed)
    model = make().eval()
    if isinstance(model, nn.Sequential):
        batches = torch.randn(3, 8, model[0].in_features)
    else:
        batches = torch.randint(8, (3, 4, 5)) if isinstance(model, Tied) else torch.randn(3, 4, 3, 4, 4)
    return fxq.prepare_qat(model, list(batches), **{"effort": "fast"} | options).eval(), list(batches)


def trained(trainable, batches, optimizer=None):
    """Its output for the first batch, after a step on each."""
    optimizer = optimizer or torch.optim.Adam(trainable.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        trainable.train()(batch)[..., 0].square().mean().backward()
        optimizer.step()
    return trainable.eval()(batches[0]).detach()
