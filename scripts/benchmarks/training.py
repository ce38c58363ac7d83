"""What quantization-aware training wins back, and what it costs."""

import copy
import importlib.util
from functools import partial

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxq
from benchmarks.measuring import in_runtime, over_first
from benchmarks.tools import torchao_quantizer
from fxq.cli.example import digits_network, shuffled_digits, trained


def digits() -> None:
    """the example's network at w2a4, before and after training"""
    torch.manual_seed(0)
    images, labels = shuffled_digits()
    model, batches = trained(digits_network(), images[400:], labels[400:]), images[400:656].split(32)
    fast = fxq.quantize(model, batches, scheme="w2a4", effort="fast")
    tuned = trained(fxq.prepare_qat(model, batches, scheme="w2a4"), images[400:], labels[400:], rate=3e-4)
    with torch.no_grad():
        outputs = [*(own(images[:400]) for own in (model, fast, tuned)), *in_runtime(tuned, [(images[:400],)])]
    plain, low, simulated, actual = ((output.argmax(1) == labels[:400]).float().mean() for output in outputs)
    print(f"float {plain:.2%}, fast {low:.2%}, trained {simulated:.2%}, and in ONNX Runtime {actual:.2%}")
    print(f"Training wins back {(actual - low) / (plain - low):.0%} of the loss")


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    optimizer.step()


def training_step() -> None:
    """a training step of ResNet-18 over the float model's, beside torchao's PT2E"""
    # torchao fails on a ReLU module that is called twice, as in torchvision, and on a BatchNorm that starts at zero.
    model, images, labels = (
        timm.create_model("resnet18", zero_init_last=False),
        torch.randn(16, 3, 224, 224),
        torch.randint(1000, (16,)),
    )
    models = {
        f"fxq, BatchNorm {mode}": fxq.prepare_qat(model, [images], effort="fast", batch_norm=mode)
        for mode in ("frozen", "updated")
    }
    if importlib.util.find_spec("torchao"):
        from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

        captured = torch.export.export(copy.deepcopy(model), (images,)).module()
        models["torchao PT2E"] = prepare_qat_pt2e(captured, torchao_quantizer(is_qat=True))
    steps = (
        partial(_step, own, torch.optim.SGD(own.parameters(), 1e-5), images, labels)
        for own in (model, *models.values())
    )
    for name, ratio in zip(models, over_first(*steps, rounds=7), strict=True):
        print(f"{name}: {ratio:.2f} of the float time")
