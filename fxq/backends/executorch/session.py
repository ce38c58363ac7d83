"""Running files in ExecuTorch."""

import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxq._support.threads import silenced
from fxq.backends.executorch.description import METHOD, Description
from fxq.errors import FxqError, first_line
from fxq.execution.artifacts import Session

_OLDEST = "1.5.1"


def library(name: str) -> Any:
    """One of ExecuTorch's modules. Its runtime fails to load with a version of PyTorch that it was not built for."""
    try:
        with silenced():
            installed = torch.torch_version.TorchVersion(importlib.metadata.version("executorch"))
            if installed < _OLDEST:
                raise ImportError(f"version {installed} is older than {_OLDEST}")
            return importlib.import_module(f"executorch.{name}")
    except (ImportError, OSError) as error:
        raise FxqError(
            f"This needs ExecuTorch, for PyTorch {torch.__version__} ({first_line(error)}). Install fxq with its "
            "'executorch' extra: pip install '.[executorch]'."
        ) from error


def runtime() -> Any:
    found = library("runtime").Runtime.get()
    library("kernels.quantized")  # those for tables, and for Q and DQ outside the delegate
    return found


class PteSession(Session):
    title = "ExecuTorch"

    def __init__(self, path: Path) -> None:
        self._program = runtime().load_program(path.read_bytes())  # it owns the methods' memory
        if METHOD not in self._program.method_names:
            raise FxqError(f"{path} was not written by fxq. Write it with `export`.")
        self.description = Description(**json.loads(self._program.load_method(METHOD).execute([])[0]))
        self._forward = self._program.load_method("forward")

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = [tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for tensor in inputs]
        return list(map(torch.as_tensor, self._forward.execute(tensors)))

    def kernels(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        return self.description.integer, self.description.floating

    def fallbacks(self) -> list[str]:
        return [f"{count} {type}" for type, count in self.description.portable.items()]
