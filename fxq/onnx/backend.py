"""The back end of a runtime that reads ONNX, built from a description of it."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.onnx.chip import Chip
from fxq.onnx.dialect import Dialect
from fxq.onnx.kernels import described_kernels
from fxq.planning.backend import Backend
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme, name_of, named_scheme


class OnnxBackend(Dialect, Backend):
    """Follows ONNX to the letter. A runtime's subclass adds its kernels, its limits and its workarounds."""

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

    def write(self, graph: Graph, path: Path, **options: Any) -> None:
        from fxq.onnx.onnx_file import write_onnx  # importing the ONNX libraries takes seconds

        write_onnx(graph, self, path, **options)

    def widest_weights(self, layer: Layer) -> int:
        return self.target.widest_weights

    def _scheme_names(self) -> Collection[str] | None:
        return self.target.schemes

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
