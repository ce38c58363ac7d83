"""The back end of a runtime that reads ONNX, built from a description of it."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxq.errors import FxqError, check_choice
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import DynamicQuantizer
from fxq.onnx.chip import FILE_FORMATS, Chip
from fxq.onnx.dialect import Dialect
from fxq.onnx.kernels import described_kernels
from fxq.onnx.sessions import PlainSession
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme, name_of, named_scheme

DEFAULT_OPSET = 21


class OnnxBackend(Dialect):
    """Follows ONNX to the letter. A runtime's subclass adds its kernels, its limits and its workarounds."""

    _status = "checked against its specification only"
    _side_suffixes: Mapping[str, Sequence[str]] = {"encodings": [".encodings"]}  # by format

    def __init__(self, target: Chip) -> None:
        self.target, self.name = target, target.name

    @functools.cached_property
    def kernels(self) -> Sequence[Kernel]:  # type: ignore[override]
        """The target's fields fill in what a kernel leaves open."""
        target = self.target
        return [
            dataclasses.replace(
                kernel,
                bits=kernel.bits or target.kernel_bits,
                bias_bits=kernel.bias_bits or target.bias_bits,
                fuses=kernel.fuses or target.fused_activations,
                saturates=kernel.saturates or target.saturates_pairs,
            )
            for kernel in (*target.kernels, *self.built_in_kernels())
        ]

    def built_in_kernels(self) -> list[Kernel]:
        return described_kernels(self.target)

    @property
    def _file_format(self) -> str:  # type: ignore[override]
        return self.target.file_format

    def write(  # type: ignore[override]
        self,
        graph: Graph,
        path: Path,
        *,
        format: str | None = None,
        opset: int = DEFAULT_OPSET,
        sizes: Mapping[str, int] | None = None,
        float_type: torch.dtype | None = None,
    ) -> None:
        from fxq.onnx.onnx_file import with_interface, write_onnx  # importing the ONNX libraries takes seconds

        for module in graph.modules():
            if format_used := getattr(module, "format", None):  # of a model that was quantized for another target
                is_dynamic = isinstance(module, DynamicQuantizer) and not format_used.block
                self._check_format(format_used, is_dynamic=is_dynamic)
        graph = with_interface(graph, self, sizes or {}, float_type)
        if (format or self._file_format) == "qdq":
            self.adapt(graph, write_onnx(graph, self, path, opset), path, float_type)
        else:
            write_onnx(graph, self, path, opset, lambda _, scales: {".encodings": scales.encodings().encode()})

    def open(self, path: Path) -> Session:
        return PlainSession(path)

    def in_standard_operators(self, graph: Graph) -> "OnnxBackend":
        is_packed = any(isinstance(module, DynamicQuantizer) and module.format.block for module in graph.modules())
        return OnnxBackend(self.target) if is_packed else self

    def _output_files(self, path: Path, options: Mapping[str, Any]) -> list[Path]:
        check_choice("format", format := options.get("format") or self._file_format, FILE_FORMATS)
        if "tokenizer" in options:
            raise FxqError(f"{path} is a file, and only a folder holds a tokenizer. End the name in a slash.")
        if path.suffix in (suffixes := self._side_suffixes.get(format, ())):
            raise FxqError(f"{path} is the name of a side file. Name the graph, such as {path.with_suffix('.onnx')}.")
        return [path, *map(path.with_suffix, suffixes), path.with_name(f"{path.name}.data")]

    def _side_files_of(self, path: Path) -> list[Path]:
        from fxq.onnx.reading import side_files_of

        return side_files_of(path)

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> Any:
        from fxq.onnx.artifact import OnnxArtifact

        return OnnxArtifact(self, graph, path, None if options is None else options.get("sizes") or {})

    def widest_weights(self, layer: Layer) -> int:
        return self.target.widest_weights

    def _scheme_names(self) -> Collection[str] | None:
        return self.target.schemes

    def _scheme(self, choice: str | Scheme) -> Scheme:
        scheme = super()._scheme(choice)
        self._check_format(scheme.weights, is_dynamic=False)
        if scheme.activations:
            self._check_format(scheme.activations, is_dynamic=scheme.dynamic)
        return scheme

    def _check_format(self, format: Format, *, is_dynamic: bool) -> None:
        if not format.element.is_in_onnx or format.tensor_scale or format.signed_scale:
            raise FxqError(
                f"The target {self.name!r} reads ONNX, in which fxq does not write {format}. Use scheme='w4', or a "
                "target that has this format: 'vllm' for FP4, 'llama.cpp' for signed scales and uneven levels."
            )
        if is_dynamic and format != Format(8):
            raise FxqError(f"ONNX quantizes dynamically only to {Format(8)}, not {format}. Use activations=Format(8).")

    def _named_scheme(self, name: str) -> Scheme:
        return named_scheme(name, self.target.weights, self.target.activations, self.target.blocked_weights)

    def _accepts(self, scheme: Scheme) -> bool:
        offered = self._named_scheme(name_of(scheme))
        rounds_alike = not scheme.activations or scheme.activations.rounding == self.target.activations.rounding
        pairs = (scheme.weights, offered.weights), (scheme.activations, offered.activations)
        return rounds_alike and all(_is_within(asked, limit) for asked, limit in pairs if asked and limit)

    def _widened(self, scheme: Scheme, bits: int) -> Scheme:
        weights, activations = scheme.weights, scheme.activations
        if weights.bits < bits:
            weights = dataclasses.replace(self.target.weights, bits=bits)
        if activations and activations.bits < bits:
            activations = dataclasses.replace(activations, bits=bits)
        return dataclasses.replace(scheme, weights=weights, activations=activations)

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        """ONNX can describe a quantized layer that has no kernel, and the runtime then computes it in float."""
        target, weights, takes_blocks = self.target, scheme.weights, layer.kind in ("linear", "embedding")
        if layer.kind not in target.layers:
            return "the target does not quantize its kind"
        if weights.block and not target.ragged_blocks and (not takes_blocks or layer.weight.shape[1] % weights.block):
            weights = dataclasses.replace(target.weights, bits=8)
        elif weights.block and not takes_blocks:
            weights = dataclasses.replace(weights, granularity="channel")
        is_grouped = layer.kind == "conv" and layer.groups > 1 and not layer.is_depthwise
        if layer.kind in target.per_tensor_layers or (is_grouped and "grouped_conv" in target.per_tensor_layers):
            weights = dataclasses.replace(weights, granularity="tensor")
        if scheme.activations and scheme.activations.bits <= 8 and weights.element.integer_bits <= 8:
            weights = dataclasses.replace(weights, bits=min(weights.bits, self.widest_weights(layer)))
        return dataclasses.replace(scheme, weights=weights)

    def _spared(self, graph: Graph) -> set[Operation]:
        """What the user has a kernel for."""
        spans = (kernel.pattern._spans(root) for kernel in self.target.kernels for root in graph.operations.values())
        return {op for found in spans for operations, _ in found for op in operations}

    def _as_data(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self.target, kernels=()))
        return {name: value for name, value in fields.items() if name != "kernels"}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnnxBackend) and (type(self), self.target) == (type(other), other.target)

    def __hash__(self) -> int:
        return hash(self.target)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.target,)


def _is_within(asked: Format, limit: Format) -> bool:
    return (
        (asked.symmetric or not limit.symmetric)
        and (asked.power_of_two or not limit.power_of_two)
        and asked.granularity in (limit.granularity, *(["tensor"] if limit.block is None else []))
    )
