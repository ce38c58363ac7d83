"""PyTorch's own integer kernels. A model that runs on them is called converted."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fxq.backends.pytorch import models
from fxq.backends.pytorch.kernels import KERNELS
from fxq.backends.pytorch.sizes import ConvertedSizes, skeleton_bytes
from fxq.capture.skeleton import Skeleton
from fxq.errors import FxqError
from fxq.ir import archive, codec
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.planning.backend import Backend
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme, named_scheme


class PyTorch(Backend):
    name, kernels = "pytorch", (*KERNELS, Kernel.FLOAT)
    _file_format, _status = "fxq", "run in PyTorch"
    _sizes = ConvertedSizes()

    def write(self, graph: Graph, path: Path, _skeleton: Skeleton | None = None) -> None:  # type: ignore[override]
        models.save(models.convert(graph, _skeleton), path)

    def open(self, path: Path) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        text, tensors = archive.read(path)
        if "converted" not in (document := json.loads(text)):
            raise FxqError(f"{path} holds no converted model. Write one with `convert().save(path)`.")
        decode = functools.partial(codec.decode, cls=Graph, backend=self)
        return functools.partial(models.run, *models.restored(document["converted"], tensors, decode))

    def _metadata_bytes(self, model: Any, graph: Graph) -> float:
        return skeleton_bytes(model, graph)

    def _offered(self) -> dict[str, Scheme]:
        return {name: named_scheme(name) for name in ("w8a8", "w8a8-dynamic", "w4a8", "w8", "w4")}

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        if scheme.weights.block and layer.kind == "conv":
            scheme = dataclasses.replace(scheme, weights=dataclasses.replace(scheme.weights, granularity="channel"))
        return super()._fit(layer, scheme)


BACKENDS = [PyTorch()]
