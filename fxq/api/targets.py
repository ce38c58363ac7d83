"""What `target=` takes, and the list of the built-in back ends."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from fxq.backends import (
    compressed_tensors,
    executorch,
    gguf,
    ncnn,
    onnxruntime,
    openvino,
    pytorch,
    qnn,
    standard,
    tensorrt,
)
from fxq.errors import FxqError, check_choice
from fxq.ir.graph import Graph
from fxq.numerics.formats import Format
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.chip import FORMAT_FIELDS, Chip
from fxq.planning.backend import Backend, check_backend
from fxq.planning.kernels import Kernel

DEFAULT_TARGET = "onnxruntime"
_BUILT_IN: list[Backend] = [
    backend
    for runtime in (onnxruntime, openvino, tensorrt, qnn, ncnn, standard, pytorch, executorch, gguf, compressed_tensors)
    for backend in runtime.BACKENDS
]
_RUNTIMES = {backend.target.runtime: type(backend) for backend in _BUILT_IN if isinstance(backend, OnnxBackend)}


class Target(Chip):
    __doc__ = Chip.__doc__

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("runtime", self.runtime, _RUNTIMES)
        check_backend(backend := _built(self))
        for name in self.schemes or ():
            backend._scheme(name)

    @staticmethod
    def named(name: str) -> "Target":
        """A built-in target.

        Raises:
            FxqError: if there is none of that name.
        """
        check_choice(
            "target", name, targets := {key: b.target for key, b in BACKENDS.items() if isinstance(b, OnnxBackend)}
        )
        return targets[name]  # type: ignore[return-value]


TargetLike = str | Target | Backend


def backend_for(target: TargetLike) -> Backend:
    if isinstance(target, Backend):
        check_backend(target)
        return target
    if isinstance(target, type) and issubclass(target, Backend):
        raise FxqError(f"target takes an instance of a back end. Pass {target.__name__}().")
    if isinstance(target, Target):
        return _built(target)
    check_choice("target", target, BACKENDS)
    return BACKENDS[target]


def saved_backend(data: str | Mapping[str, Any]) -> Backend:
    """From what a file holds of one."""
    if isinstance(data, str):
        return backend_for(data)
    if "backend" in data:
        built_in = BACKENDS.get(name := str(data["backend"]))
        return _Absent(name) if built_in is None or isinstance(built_in, OnnxBackend) else built_in
    fields: dict[str, Any] = {**data, **{name: Format(**data[name]) for name in FORMAT_FIELDS}}
    return backend_for(Target(**fields))


@functools.lru_cache(maxsize=64)
def _built(target: Target) -> OnnxBackend:
    return _RUNTIMES[target.runtime](target)


class _Absent(Backend):
    """Stands for a user's back end in a loaded model, which keeps its plan but no code."""

    def __init__(self, name: str) -> None:
        self.name, self.kernels = name, [Kernel.FLOAT]

    def write(self, graph: Graph, path: Path, **options: Any) -> NoReturn:
        self.open(path)

    def open(self, path: Path) -> NoReturn:
        raise FxqError(f"A saved model holds no code. Set `quantized.target` to your back end {self.name!r} again.")


BACKENDS = {
    backend.name: _built(Target(**vars(backend.target))) if isinstance(backend, OnnxBackend) else backend
    for backend in _BUILT_IN
}
