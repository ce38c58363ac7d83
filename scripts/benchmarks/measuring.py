"""Clocks, memory and error."""

import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import fxq
from fxq.api.targets import BACKENDS


def in_runtime(quantized: fxq.QuantizedModel, batches: list[tuple[Tensor, ...]]) -> list[Tensor]:
    """The first output of its file in ONNX Runtime, for each batch."""
    with tempfile.TemporaryDirectory() as folder:
        quantized.export(path := Path(folder, "model.onnx"))
        run = BACKENDS["onnxruntime"].open(path)
        return [run(batch)[0] for batch in batches]


def sqnr(reference: Any, actual: Any) -> float:
    """In dB, over all tensors of two results."""
    pairs = list(zip(tree_leaves(reference), tree_leaves(actual), strict=True))
    signal = sum(want.square().sum(dtype=torch.float64) for want, _ in pairs)
    return 10 * math.log10(signal / sum((want - got).square().sum(dtype=torch.float64) for want, got in pairs))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def over_first(*works: Callable[[], object], rounds: int = 15) -> list[float]:
    """The median time of each further work over the first's. They take turns, so that a busy moment slows all."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)][1:]
    return [statistics.median(own[index] / own[0] for own in times) for index in range(1, len(works))]


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the resident megabytes that it adds at its peak. This needs Linux."""

    def peak() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    return seconds(work), peak() - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
