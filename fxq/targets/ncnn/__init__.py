"""Tencent's ncnn. Its int8 layers round their own input, with a symmetric scale, and write floats."""

from dataclasses import replace
from pathlib import Path

from fxq.ir.layers import Layer
from fxq.numerics.formats import Format
from fxq.planning.schemes import Scheme
from fxq.targets.ncnn.session import NcnnSession
from fxq.targets.runtime import RUNTIMES, Runtime
from fxq.targets.sessions import Session
from fxq.targets.target import Target


class _Ncnn(Runtime):
    title, runs_here = "ncnn", True

    def declines(self, layer: Layer, scheme: Scheme) -> str | None:
        """Only these become layers that read a table. It has no batch axis, so a matrix is one row to it."""
        if layer.groups > 1 and not layer.channels // layer.groups % 8:
            return "on x86, ncnn's int8 kernel miscomputes groups of 8 outputs, or of a multiple of 8"
        if layer.kind == "conv":
            is_planar = len(layer.input.shape) == len(layer.weight.shape) == 4
            return None if is_planar else "ncnn quantizes only convolutions of images"
        samples = next(iter(layer.op.graph.inputs.values())).shape[:1]
        return None if layer.input.shape[:-1] == samples else "ncnn quantizes a linear layer only on one row a sample"

    def for_training(self, target: Target) -> Target:
        """Checkpoints hold scales for the layers that it declines, too."""
        return replace(target, runtime="other")

    def _session(self, path: Path) -> Session:
        return NcnnSession(path)


RUNTIMES["ncnn"] = _Ncnn()
NCNN = Target(
    "ncnn",
    activations=Format(symmetric=True, rounding="half_away_from_zero"),
    bias_bits=None,
    layers=["conv", "linear"],
    per_tensor_layers=["grouped_conv"],
    file_format="ncnn",
    runtime="ncnn",
)
