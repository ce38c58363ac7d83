"""`fxq example`: train a small residual network on handwritten digits, quantize it, and measure both."""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._support.extras import require
from fxq._support.files import writable
from fxq.analysis.timing import float_graph, latencies, megabytes
from fxq.api.pipeline import quantize

_WIDTH, _EPOCHS, _BATCH_SIZE = 64, 5, 32


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_convolution(width, width), nn.ReLU(), *_convolution(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def digits_network() -> nn.Module:
    return nn.Sequential(
        *_convolution(1, _WIDTH),
        nn.ReLU(),
        ResidualBlock(_WIDTH),
        *_convolution(_WIDTH, 2 * _WIDTH, stride=2),
        nn.ReLU(),
        ResidualBlock(2 * _WIDTH),
        ResidualBlock(2 * _WIDTH),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * _WIDTH, 10),
    )


def shuffled_digits() -> tuple[Tensor, Tensor]:
    digits = require("sklearn.datasets", "example").load_digits()
    order = torch.randperm(len(digits.target))
    return torch.tensor(digits.images).float().unsqueeze(1)[order] / 16, torch.tensor(digits.target)[order]


def run_example(arguments: argparse.Namespace) -> None:
    if output := arguments.output:
        writable(output)
    require("onnxruntime", "example")
    torch.manual_seed(0)
    images, labels = shuffled_digits()
    train, test = slice(400, None), slice(400)

    print(f"Training on {len(labels[train])} of scikit-learn's handwritten digits ...", flush=True)
    model = trained(digits_network(), images[train], labels[train])
    quantized = quantize(model, images[train][:256].split(_BATCH_SIZE))
    print(quantized.summary())
    backend = quantized._backend

    with tempfile.TemporaryDirectory() as folder:
        paths = {"float": Path(folder, "float.onnx"), "int8": output or Path(folder, "int8.onnx")}
        backend.write(float_graph(quantized.graph, backend), paths["float"])
        quantized.export(paths["int8"])
        sessions = [backend.open(path) for path in paths.values()]
        print(f"\nIn ONNX Runtime, on {len(labels[test])} other digits; latency for a batch of 64:")
        print(f"{'':6}{'accuracy':>10}{'size':>11}{'latency':>11}")
        for (name, path), run, latency in zip(paths.items(), sessions, latencies(sessions, [images[:64]]), strict=True):
            accuracy = (run([images[test]])[0].argmax(1) == labels[test]).float().mean()
            print(f"{name:6}{accuracy:10.2%}{megabytes(path):8.2f} MB{latency:8.1f} ms")


def _convolution(inputs: int, outputs: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)


def trained(model: nn.Module, images: Tensor, labels: Tensor, rate: float = 3e-3) -> nn.Module:
    batches = [batch for _ in range(_EPOCHS) for batch in torch.randperm(len(labels)).split(_BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()
