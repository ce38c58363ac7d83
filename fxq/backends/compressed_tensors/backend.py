"""vLLM's rules, and the way to its folder."""

import dataclasses
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.backends.compressed_tensors.architectures import check_architecture, is_expert
from fxq.backends.compressed_tensors.kernels import KERNELS, why_float
from fxq.backends.compressed_tensors.packing import SIZES
from fxq.backends.compressed_tensors.session import TransformersSession
from fxq.backends.compressed_tensors.writer import write_model
from fxq.capture.skeleton import Skeleton, is_transformers_model
from fxq.checkpoints.backend import CheckpointBackend
from fxq.errors import FxqError
from fxq.execution.artifacts import Session
from fxq.generative.tokenizers import write_tokenizer
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, unquantized
from fxq.modules.replacing import MisfitError
from fxq.planning.kernels import Operands
from fxq.planning.matching import Quantizers
from fxq.planning.schemes import Scheme, name_of

_SUFFIXES_OF_FILES = (".gguf", ".onnx", ".pte", ".safetensors")


class Vllm(CheckpointBackend):
    name, kernels, _sizes = "vllm", KERNELS, SIZES
    _file_format, _status, _writes_folder = "compressed-tensors", "run in transformers, not in vLLM", True

    def write(  # type: ignore[override]
        self, graph: Graph, path: Path, *, _skeleton: Skeleton | None, _destination: Path, tokenizer: Any = None
    ) -> None:
        checkpoint = self._checkpoint(graph, _skeleton)
        assert _skeleton is not None
        self._check_formats(graph)
        write_tokenizer(path, _destination, _skeleton, tokenizer, has_tokens=True)
        write_model(path, checkpoint, _skeleton, self._fused_set)

    def open(self, path: Path) -> Session:
        return TransformersSession(path)

    def _check_model(self, model: Any) -> None:
        """A plain module may simulate and train in these formats, which no other target has all of."""
        if is_transformers_model(model) or hasattr(model, "peft_config"):
            super()._check_model(model)

    def _check_decoder(self, model: Any) -> None:
        require("compressed_tensors", "vllm")  # for the check on export
        try:
            check_architecture(model)
        except MisfitError as misfit:
            raise FxqError(
                f"The target {self.name!r} cannot take {type(model).__name__}: {misfit}. Choose another target."
            ) from misfit

    def _check_formats(self, graph: Graph) -> None:
        """The graph may have been placed for another target, or have had layers switched off in training."""
        first_of_set: dict[Hashable, Layer] = {}
        for layer in all_layers(graph):
            first, operands = first_of_set.setdefault(self._fused_set(layer), layer), Quantizers().operands(layer)
            fitted = operands and self._fit(layer, Scheme(*operands[:2], dynamic=operands.dynamic))
            if fitted and (isinstance(fitted, str) or Operands.of(fitted) != operands):
                reason = fitted if isinstance(fitted, str) else "the target does not have its formats"
                raise FxqError(f"Cannot write {layer.name}: {reason}. Quantize the model with target={self.name!r}.")
            if operands != Quantizers().operands(first):
                raise FxqError(f"vLLM fuses {layer.name} with {first.name}. Quantize both alike, or neither.")

    def _metadata_bytes(self, model: Any, graph: Graph) -> float:
        """The parts that calibration never ran, such as a tower for images, are written as they are."""
        ran = {op.module for op in graph.operations.values()}
        named = model.named_parameters() if is_transformers_model(model) else ()
        unused = (tensor for path, tensor in named if path.rpartition(".")[0] not in ran)
        return sum(SIZES.parameter + one.numel() * (SIZES.float_weight if one.dim() == 2 else 4) for one in unused)

    def _output_files(self, path: Path, options: Mapping[str, Any]) -> list[Path]:
        if path.suffix.lower() in _SUFFIXES_OF_FILES:
            raise FxqError(f"Cannot write {path}: the target {self.name!r} writes a folder. Name one, as {path.stem}/.")
        return []

    def _scheme(self, choice: str | Scheme) -> Scheme:
        """The table and the head are float anyway, and a wider first layer would take its whole fused set along."""
        scheme = super()._scheme(choice)
        return dataclasses.replace(scheme, edge_bits=scheme.weights.bits)

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        if is_expert(layer.op.module):
            if scheme.activations:
                raise FxqError(
                    f"transformers does not load experts such as {layer.name} with quantized activations, so the "
                    f"target {self.name!r} cannot give them {name_of(scheme)}. Use scheme='w4' or 'w8'."
                )
            scheme = Scheme(dataclasses.replace(scheme.weights, symmetric=True))  # nor with zero points
        return why_float(layer) or super()._fit(layer, scheme)

    def _fused_set(self, layer: Layer) -> Hashable:
        """vLLM merges a module's layers that read one input. transformers has one scheme for all experts."""
        if is_expert(layer.op.module):
            return "experts"
        if layer.kind != "linear" or why_float(layer):
            return layer
        return layer.op.module.rpartition(".")[0], unquantized(layer.input)
