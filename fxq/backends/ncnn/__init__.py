"""Tencent's ncnn. Its int8 layers round their own input, with a symmetric scale, and write floats."""

from pathlib import Path

from fxq.backends.ncnn.session import NcnnSession
from fxq.ir.layers import Layer
from fxq.numerics.formats import Format
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.chip import Chip
from fxq.onnx.sessions import Session
from fxq.planning.schemes import Scheme


def declines(layer: Layer) -> str | None:
    """Only these become layers that read a table. It has no batch axis, so a matrix is one row to it."""
    if layer.groups > 1 and not layer.channels // layer.groups % 8:
        return "on x86, ncnn's int8 kernel miscomputes groups of 8 outputs, or of a multiple of 8"
    if layer.kind == "conv":
        is_planar = len(layer.input.shape) == len(layer.weight.shape) == 4
        return None if is_planar else "ncnn quantizes only convolutions of images"
    samples = next(iter(layer.op.graph.inputs.values())).shape[:1]
    return None if layer.input.shape[:-1] == samples else "ncnn quantizes a linear layer only on one row a sample"


class Ncnn(OnnxBackend):
    title, runs_here = "ncnn", True

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        fitted = super()._fit(layer, scheme)
        return fitted if isinstance(fitted, str) else declines(layer) or fitted

    def _session(self, path: Path) -> Session:
        return NcnnSession(path)


_TARGET = Chip(
    "ncnn",
    activations=Format(symmetric=True, rounding="half_away_from_zero"),
    bias_bits=None,
    layers=["conv", "linear"],
    per_tensor_layers=["grouped_conv"],
    file_format="ncnn",
    runtime="ncnn",
)
BACKENDS = [Ncnn(_TARGET)]
