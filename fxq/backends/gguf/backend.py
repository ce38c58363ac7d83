"""The way from a plan to llama.cpp."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.backends.gguf.architectures import Decoder
from fxq.backends.gguf.artifact import GgufArtifact
from fxq.backends.gguf.blocks import BLOCK_TYPES
from fxq.backends.gguf.kernels import KERNELS, BlockSizes
from fxq.backends.gguf.metadata import (
    TENSOR_ENTRY_BYTES,
    NoTokenizerError,
    metadata_bytes,
    model_metadata,
    published_tokenizer,
)
from fxq.backends.gguf.reference import ReferenceSession
from fxq.backends.gguf.session import LlamaCppSession, is_installed
from fxq.backends.gguf.writer import write_gguf
from fxq.capture.revisions import revision_of
from fxq.capture.skeleton import REVISION, Skeleton
from fxq.checkpoints.backend import CheckpointBackend
from fxq.errors import FxqError
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme
from fxq.planning.sizes import size_limit


class LlamaCpp(CheckpointBackend):
    name, kernels = "llama.cpp", (*KERNELS, Kernel.FLOAT)
    _file_format, _status, _suffix = "gguf", "run in llama.cpp", ".gguf"
    _sizes = BlockSizes(operation=0, quantizer=0, parameter=TENSOR_ENTRY_BYTES, float_weight=2)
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
        return LlamaCppSession(path) if is_installed() else ReferenceSession(path)

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> GgufArtifact:
        return GgufArtifact(self, graph, path)

    def _check_decoder(self, model: Any) -> None:
        require("gguf", "gguf")
        Decoder(model)
        if model.device.type != "meta":  # a hollow one is being exported, perhaps with another tokenizer
            with contextlib.suppress(NoTokenizerError):
                model_metadata(model, published_tokenizer(model, revision_of(model)))

    def _metadata_bytes(self, model: Any, graph: Graph) -> float:
        return metadata_bytes(model, revision_of(model))

    def _fused_set(self, layer: Layer) -> Hashable:
        """A file holds a tied head and its table once."""
        return layer.weight

    def _named_scheme(self, name: str) -> Scheme:
        """Block types go by their own names too."""
        format = BLOCK_TYPES.get(str(name).upper())
        return Scheme(format) if format else super()._named_scheme(name)

    def _widened(self, scheme: Scheme, bits: int) -> Scheme:
        """Uneven levels widen to even ones."""
        wide = BLOCK_TYPES["Q5_0" if bits <= 5 else "Q8_0"]
        return dataclasses.replace(scheme, weights=wide) if scheme.weights.bits < bits else scheme
