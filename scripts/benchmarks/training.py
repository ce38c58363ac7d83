"""What quantization-aware training wins back, and what it costs."""

import copy
import importlib.util
import tempfile
import time
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxq
from benchmarks import workloads
from benchmarks.measuring import over_first
from benchmarks.tools import torchao_quantizer
from fxq.analysis.sessions import open_session
from fxq.cli.example import digits_network, shuffled_digits, trained


def _in_runtime(quantized: fxq.QuantizedModel, batches: list[tuple[Tensor, ...]]) -> list[Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        quantized.export(path := Path(folder, "model.onnx"))
        run = open_session(path)
        return [run(batch)[0] for batch in batches]


def digits() -> None:
    """the example's network at w2a4, before and after training"""
    torch.manual_seed(0)
    images, labels = shuffled_digits()
    model, batches = trained(digits_network(), images[400:], labels[400:]), images[400:656].split(32)
    fast = fxq.quantize(model, batches, scheme="w2a4", effort="fast")
    tuned = trained(fxq.prepare_qat(model, batches, scheme="w2a4"), images[400:], labels[400:], rate=3e-4)
    with torch.no_grad():
        outputs = [*(own(images[:400]) for own in (model, fast, tuned)), *_in_runtime(tuned, [(images[:400],)])]
    plain, low, simulated, actual = ((output.argmax(1) == labels[:400]).float().mean() for output in outputs)
    print(f"float {plain:.2%}, fast {low:.2%}, trained {simulated:.2%}, and in ONNX Runtime {actual:.2%}")
    print(f"Training wins back {(actual - low) / (plain - low):.0%} of the loss")


def fine_tuning(data: Path, steps: int) -> None:
    """distilbert_sst2 at w4a4 in ONNX Runtime, before and after training"""
    torch.manual_seed(0)
    work, rows = workloads.WORKLOADS["distilbert_sst2"](data), workloads.sst2(data, "train")
    before = work.score(_in_runtime(fxq.quantize(work.model, work.calibration, scheme="w4a4"), work.evaluation))
    print(f"After post-training quantization: {before:.2f}%", flush=True)

    student = fxq.prepare_qat(work.model, work.calibration, scheme="w4a4")
    batches = workloads.tokenize(workloads.DISTILBERT, [rows[index][0] for index in torch.randperm(len(rows))])
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-5, total_steps=steps, pct_start=0.1)
    start = time.perf_counter()
    for step in range(steps):
        ids, mask = batches[step % len(batches)]
        batch = [tensor[:, : mask.sum(1).max()] for tensor in (ids, mask)]
        optimizer.zero_grad()
        F.mse_loss(student(*batch), student.teacher(*batch)).backward()
        optimizer.step()
        schedule.step()
    minutes = (time.perf_counter() - start) / 60
    after = work.score(_in_runtime(student.eval(), work.evaluation))
    print(f"After {steps} steps of distillation, in {minutes:.1f} minutes: {after:.2f}%")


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
        models["torchao PT2E"] = prepare_qat_pt2e(captured, torchao_quantizer(training=True))
    steps = (
        partial(_step, own, torch.optim.SGD(own.parameters(), 1e-5), images, labels)
        for own in (model, *models.values())
    )
    for name, ratio in zip(models, over_first(*steps, rounds=7), strict=True):
        print(f"{name}: {ratio:.2f} of the float time")
