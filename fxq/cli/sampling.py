"""Choosing the samples to calibrate on."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

_FEWEST_WINDOWS = 4


def spread(items: Sequence[T], samples: int) -> list[T]:
    # Data is often sorted by class, so the first samples would not be typical.
    return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), min(samples, len(items))))]


def batched(items: Sequence[T], samples: int, batch_size: int) -> list[list[T]]:
    chosen = spread(items, samples)
    return [chosen[start : start + batch_size] for start in range(0, len(chosen), batch_size)]


def windows(text: str, count: int, characters: int) -> list[str]:
    """At most `count` stretches, spread evenly over `text`. Each is twice as long as is wanted, if there is enough."""
    count = min(count, max(_FEWEST_WINDOWS, math.ceil(len(text) / characters)))
    step = math.ceil(len(text) / count)
    stretches = (text[start : start + min(step, 2 * characters)] for start in range(0, len(text), step))
    return [stretch for stretch in stretches if stretch.strip()]


def packed(chats: Sequence[list[int]], count: int, length: int) -> list[list[int]]:
    """At most `count` windows of tokens, spread evenly over `chats`. Each starts where a chat does, as in use.

    A chat that is too long loses its middle, since its start may be no more than a system prompt that all share.
    """
    head = length // 4
    chats = [chat if len(chat) <= length else chat[:head] + chat[head - length :] for chat in chats]
    count = min(count, len(chats), max(_FEWEST_WINDOWS, math.ceil(sum(map(len, chats)) / length)))
    bounds = itertools.pairwise(index * len(chats) // count for index in range(count + 1))
    return [list(itertools.chain(*chats[start:end]))[:length] for start, end in bounds]
