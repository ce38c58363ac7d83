"""Which formats each layer takes, and the way to its files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fxq.backends.executorch.artifact import PteArtifact
from fxq.backends.executorch.costs import PteSizes, XnnpackCosts
from fxq.backends.executorch.kernels import BLOCKS, KERNELS, STATIC, TOKENS, dynamic_format
from fxq.backends.executorch.lowering import lowered
from fxq.backends.executorch.rewrites import RULES
from fxq.backends.executorch.session import PteSession, runtime
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of
from fxq.ir.operators import CLAMPS
from fxq.ir.views import Operation, passes_scale
from fxq.planning.backend import Backend, Schemes
from fxq.planning.schemes import WEIGHTS, Scheme
from fxq.rewrite.pattern import Rule


class ExecuTorch(Backend):
    name, kernels = "executorch", KERNELS
    _file_format, _suffix, _status = "pte", ".pte", "run on ExecuTorch with XNNPACK"
    costs = XnnpackCosts.measured(__package__)
    _sizes, _merges_siblings = PteSizes(), False

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        return RULES

    def write(  # type: ignore[override]
        self, graph: Graph, path: Path, *, sizes: Mapping[str, int] = {}, bounds: Mapping[str, int] = {}
    ) -> None:
        if graph._has_integer_outputs:
            raise FxqError("A .pte file gives float outputs. Quantize without integer_outputs.")
        graph = graph._on_cpu()
        path.write_bytes(lowered(graph, self._plan_for(graph), sizes, bounds))

    def open(self, path: Path) -> PteSession:
        return PteSession(path)

    def _output_files(self, path: Path, options: Mapping[str, Any]) -> list[Path]:
        runtime()  # whose lack is better known before the work
        return [path]

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> PteArtifact:
        return PteArtifact(self, graph, path)

    def _offered(self) -> dict[str, Scheme]:
        w8, w4 = Scheme(WEIGHTS), Scheme(BLOCKS)
        return {"w8a8": STATIC, "w8": w8, "w4": w4, "w8a8-dynamic": w8, "w4a8-dynamic": w4}

    def _accepts(self, scheme: Scheme) -> bool:
        return scheme.weights in (WEIGHTS, BLOCKS) and scheme.activations in (None, STATIC.activations, TOKENS)

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        """Weights alone have no kernel, so a layer rounds its input as it comes.

        So does a linear layer on tokens, which differ too much for one scale, and one whose output is wanted in float:
        with calibrated scales it would have to round that too.
        """
        may_be_static = layer.kind != "linear" or (len(layer.input.shape) <= 2 and _feeds_layers(layer.op))
        if layer.kind != "embedding" and not (may_be_static and scheme.activations and not scheme.dynamic):
            scheme = Scheme(scheme.weights, dynamic_format(layer), dynamic=True)
        return super()._fit(layer, scheme)


def _feeds_layers(op: Operation) -> bool:
    """Whether nothing but layers computes from its output."""

    def passes_on(reader: Operation) -> bool:
        return (reader.type in CLAMPS or passes_scale(reader)) and _feeds_layers(reader)

    return not op.output.is_output and all(layer_of(reader) or passes_on(reader) for reader in op.children)
