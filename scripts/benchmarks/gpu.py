"""Calibration on a GPU, against its targets. Weights and images are random, and in the device's memory."""

import sys
import time
from collections.abc import Callable, Iterator

import torch
import torchvision

import fxq
from fxq._support.precision import full_precision

_DEVICE = torch.device("cuda")


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first run picks kernels and allocates
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _figures() -> Iterator[tuple[str, float, float]]:
    """Each with the most that it may be."""
    model = torchvision.models.resnet50().eval().to(_DEVICE)
    batches = torch.randn(1024, 3, 224, 224, device=_DEVICE).split(64)
    fxq.normalize(graph := fxq.trace(model, batches[0]))
    fxq.stages.place(graph)
    with torch.no_grad(), full_precision(_DEVICE):  # as in calibration
        forward = _seconds(lambda: [model(batch) for batch in batches])
    yield "Min-max calibration over float passes", _seconds(lambda: fxq.stages.calibrate(graph, batches)) / forward, 1.3
    yield "Seconds for the default on 1,024 images", _seconds(lambda: fxq.quantize(model, batches, progress=False)), 20


if __name__ == "__main__":
    print(f"ResNet-50 on {torch.cuda.get_device_name()}, torch {torch.__version__}")
    figures = list(_figures())
    for name, figure, most in figures:
        print(f"{name}: {figure:.2f} (at most {most})")
    sys.exit(any(figure > most for _, figure, most in figures))
