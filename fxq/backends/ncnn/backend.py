"""Which layers it quantizes, and the way to its files."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fxq.backends.ncnn.network import declines
from fxq.backends.ncnn.session import NcnnSession
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.onnx.backend import OnnxBackend
from fxq.planning.schemes import Scheme


class Ncnn(OnnxBackend):
    _status = "run on ncnn"
    _side_suffixes: Mapping[str, Sequence[str]] = {**OnnxBackend._side_suffixes, "ncnn": [".param", ".bin", ".table"]}

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        fitted = super()._fit(layer, scheme)
        return fitted if isinstance(fitted, str) else declines(layer) or fitted

    @functools.wraps(OnnxBackend.write)  # `export` reads the options from that signature
    def write(self, graph: Graph, path: Path, *, format: str | None = None, **options: Any) -> None:
        from fxq.backends.ncnn.writer import write_ncnn  # importing the ONNX libraries takes seconds

        if (format or self._file_format) == "ncnn":
            write_ncnn(graph, self, path, **options)
        else:
            super().write(graph, path, format=format, **options)

    def open(self, path: Path) -> Session:
        return NcnnSession(path)

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> Any:
        from fxq.backends.ncnn.artifact import NcnnArtifact

        is_other_format = options is not None and (options.get("format") or self._file_format) != "ncnn"
        return super()._artifact(graph, path, options) if is_other_format else NcnnArtifact(self, graph, path)
