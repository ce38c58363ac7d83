"""Sharing the process with other threads, though `torch.export` and fxq change settings that belong to all of it."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_lock = threading.RLock()
_silent_thread: ContextVar[int | None] = ContextVar("silent_thread", default=None)


@contextmanager
def exclusively() -> Iterator[None]:
    """Wait until no other thread is inside. It nests, and `@exclusively()` decorates a function.

    Do not wait inside for another thread that uses fxq.
    """
    with _lock:
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """Drop this thread's warnings, log records and standard error. Those of other threads pass."""
    with exclusively(), ExitStack() as stack:
        if not _is_silent():
            stack.callback(_silent_thread.reset, _silent_thread.set(threading.get_ident()))
            for muting in (_muting_warnings, _muting_logs, _muting_stderr):
                stack.enter_context(muting())
        yield


def _is_silent() -> bool:
    return _silent_thread.get() == threading.get_ident()


class _MatchesWhileSilent(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_silent()


class _SilencedWarning(Warning, metaclass=_MatchesWhileSilent):
    """To a filter, every warning of the silent thread is one of these."""


@contextmanager
def _muting_warnings() -> Iterator[None]:
    # Not `catch_warnings`, which would undo the filters that other threads add meanwhile.
    warnings.simplefilter("ignore", _SilencedWarning)
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(("ignore", None, _SilencedWarning, None, 0))  # type: ignore[attr-defined]


@contextmanager
def _muting_logs() -> Iterator[None]:
    make_record = logging.getLogRecordFactory()

    def make_muted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if _is_silent():
            record.levelno = logging.NOTSET - 1  # below the level of every handler
        return record

    logging.setLogRecordFactory(make_muted_record)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is make_muted_record:
            logging.setLogRecordFactory(make_record)


class _MutedStream:
    """A handler that is made meanwhile keeps this stream, so it goes on working afterwards."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if _is_silent() else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def _muting_stderr() -> Iterator[None]:
    muted = _MutedStream(sys.stderr)
    sys.stderr = muted if sys.stderr else sys.stderr  # a program without a console has none
    try:
        yield
    finally:
        if sys.stderr is muted:
            sys.stderr = muted.stream
