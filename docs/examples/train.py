"""Train a small network at 4 bits in an ordinary loop, and export it. Needs the `example` extra."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import fxq

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
train_images, train_labels, test_images, test_labels = images[300:], labels[300:], images[:300], labels[:300]


def train(network: nn.Module, rate: float, epochs: int) -> None:
    optimizer = torch.optim.AdamW(network.train().parameters(), rate)
    for _ in range(epochs):
        for chosen in torch.randperm(len(train_labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(train_images[chosen]), train_labels[chosen]).backward()
            optimizer.step()


@torch.no_grad()
def accuracy(network: nn.Module) -> float:
    return (network.eval()(test_images).argmax(1) == test_labels).float().mean().item()


model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(512, 10)),
)
train(model, rate=3e-3, epochs=4)
print(f"float: {accuracy(model):.1%}")

trainable = fxq.prepare_qat(model, train_images[:128].split(32), scheme="w4a4")
print(f"quantized: {accuracy(trainable):.1%}")
train(trainable, rate=3e-4, epochs=2)
print(f"trained: {accuracy(trainable):.1%}")
trainable.export("digits.onnx")
