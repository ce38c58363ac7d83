"""How fxq's own costs grow. Weights and data are random."""

from functools import partial

import torch
import torchvision
from torch import nn

import fxq
from benchmarks.measuring import cost, in_new_process, over_first, seconds


def normalization() -> None:
    """normalize on 200 and on 2,000 Conv-BN-ReLU blocks"""
    times = {}
    for count in (20, 200, 2000):  # the first only warms up
        blocks = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(count))
        graph = fxq.trace(nn.Sequential(*blocks), torch.randn(2, 4, 2, 2), dynamic_shapes={"input": []})
        times[count] = seconds(partial(fxq.normalize, graph))
        assert len(graph.operations) == 2 * count
    print(f"200 blocks: {times[200]:.1f} s; 2,000: {times[2000]:.1f} s, {times[2000] / times[200]:.1f} times as long")


def _quantize_images(count: int) -> tuple[float, float]:
    model = torchvision.models.resnet18()
    return cost(lambda: fxq.quantize(model, (torch.randn(8, 3, 224, 224) for _ in range(count // 8)), progress=False))


def more_data() -> None:
    """the default effort on ResNet-18, with 128 and with 1,280 images"""
    few, many = (in_new_process(_quantize_images, count) for count in (128, 1280))
    print(f"128 images: {few[0]:.1f} s, {few[1]:.0f} MB")
    print(f"1,280 images: {many[0] / few[0]:.2f} times the time, {many[1] / few[1]:.2f} times the peak memory")


@torch.no_grad()
def simulation() -> None:
    """ResNet-18 simulated in eval mode, over the float model"""
    model, batch = torchvision.models.resnet18().eval(), torch.randn(8, 3, 224, 224)
    quantized = fxq.quantize(model, [batch], effort="fast")
    for x in (batch, batch[:1]):
        print(f"Batch of {len(x)}: {over_first(partial(model, x), partial(quantized, x))[0]:.2f} of the float time")
