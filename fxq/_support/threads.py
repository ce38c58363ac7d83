"""Taking turns, since `torch.export` and fxq change settings that belong to the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    """Wait until no other thread is inside. It nests, and `@exclusively()` decorates a function.

    Do not wait inside for another thread that uses fxq.
    """
    with _lock:
        yield
