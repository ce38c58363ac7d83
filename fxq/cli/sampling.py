"""Choosing the samples to calibrate on."""

import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def batched(items: Sequence[T], samples: int, batch_size: int) -> list[list[T]]:
    # Data is often sorted by class, so the first samples would not be typical.
    chosen = [items[index] for index in sorted(random.Random(0).sample(range(len(items)), min(samples, len(items))))]
    return [chosen[start : start + batch_size] for start in range(0, len(chosen), batch_size)]
