"""llama.cpp's kernels, and the way to its files."""

import contextlib
import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.backends.gguf.architectures import Decoder
from fxq.backends.gguf.artifact import GgufArtifact
from fxq.backends.gguf.blocks import BLOCK, BLOCK_TYPES, block_bytes
from fxq.backends.gguf.metadata import (
    TENSOR_ENTRY_BYTES,
    NoTokenizerError,
    metadata_bytes,
    model_metadata,
    published_tokenizer,
)
from fxq.backends.gguf.reference import ReferenceSession
from fxq.backends.gguf.session import PROGRAM, LlamaCppSession
from fxq.backends.gguf.writer import write_gguf
from fxq.capture.revisions import revision_of
from fxq.capture.skeleton import REVISION, Skeleton
from fxq.checkpoints.backend import CheckpointBackend
from fxq.errors import FxqError
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel, Operands
from fxq.planning.schemes import Scheme
from fxq.planning.sizes import Sizes, size_limit
from fxq.planning.work import size
from fxq.rewrite.pattern import Pattern

_ROUNDED_INPUT = Format(8, symmetric=True, granularity=BLOCK)
_SCHEMES = [Scheme(format) for format in BLOCK_TYPES.values()]


class _BlockKernel(Kernel):
    """A product rounds each block of its input to int8."""

    def _rounded_input(self, layer: Layer, weights: Format) -> Format | None:
        return _ROUNDED_INPUT if layer.kind == "linear" else None

    def _declines(self, operands: Operands) -> str | None:
        is_rounded = operands.activations == _ROUNDED_INPUT
        return super()._declines(Operands(operands.weights, None) if is_rounded else operands)


def _check_rows(op: Operation) -> str | None:
    [layer] = layers_of(op)
    return f"its rows are no multiple of {BLOCK} long" if layer.weight.shape[-1] % BLOCK else None


class _BlockSizes(Sizes):
    def weight(self, layer: Layer, format: Format) -> float:
        return size(layer.weight) / BLOCK * block_bytes(format)


class LlamaCpp(CheckpointBackend):
    name = "llama.cpp"
    kernels = (
        *(
            _BlockKernel(
                name, Pattern(type, name="op", where=layers_of), schemes=_SCHEMES, check=_check_rows, output="float"
            )
            for name, type in (("mul_mat", "linear"), ("get_rows", "embedding"))
        ),
        Kernel.FLOAT,
    )
    _file_format, _status, _suffix = "gguf", "run in llama.cpp", ".gguf"
    _sizes = _BlockSizes(operation=0, quantizer=0, parameter=TENSOR_ENTRY_BYTES, float_weight=2)
    _weight_widths, _merges_siblings = (5, 8), False

    def write(self, graph: Graph, path: Path, *, _skeleton: Skeleton | None, tokenizer: Any = None) -> None:  # type: ignore[override]
        model = (checkpoint := self._checkpoint(graph, _skeleton)).model
        assert _skeleton is not None
        if tokenizer is None:
            tokenizer = published_tokenizer(model, _skeleton.config.get(REVISION, "main"))
        write_gguf(path, checkpoint, model_metadata(model, getattr(tokenizer, "tokenizer", tokenizer)))
        if (excess := path.stat().st_size - size_limit(graph)) > 0:
            raise FxqError(
                f"With this tokenizer the file is {excess / 1e6:.2g} MB over max_size. Quantize again with that much "
                "less, or from a folder that holds both the model and this tokenizer."
            )

    def open(self, path: Path) -> Session:
        return LlamaCppSession(path) if shutil.which(PROGRAM) else ReferenceSession(path)

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> GgufArtifact:
        return GgufArtifact(self, graph, path)

    def _check_decoder(self, model: Any) -> None:
        require("gguf", "gguf")
        Decoder(model)
        if model.device.type != "meta":  # a hollow one is being exported, perhaps with another tokenizer
            with contextlib.suppress(NoTokenizerError):
                model_metadata(model, published_tokenizer(model, revision_of(model)))

    def _metadata_bytes(self, model: Any, graph: Graph | None = None) -> float:
        return metadata_bytes(model, revision_of(model))

    def _named_scheme(self, name: str) -> Scheme:
        """Block types go by their own names too."""
        format = BLOCK_TYPES.get(str(name).upper())
        return Scheme(format) if format else super()._named_scheme(name)

    def _widened(self, scheme: Scheme, bits: int) -> Scheme:
        """Uneven levels widen to even ones."""
        wide = BLOCK_TYPES["Q5_0" if bits <= 5 else "Q8_0"]
        return dataclasses.replace(scheme, weights=wide) if scheme.weights.bits < bits else scheme
