"""ncnn's two files: a list of layers as text, and their tensors one after another."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fxq._support.extras import require
from fxq.errors import FxqError, some
from fxq.ir.layers import Layer

_FLOAT32, _INT8 = bytes(4), (0x000D4B38).to_bytes(4, "little")  # the tag before a weight
# For each type that has an int8 kernel: the keys of its weight's size and of its bias flag, and its kind of scales.
_WEIGHTED = {"Convolution": ("6", "5", "2"), "ConvolutionDepthWise": ("6", "5", "1"), "InnerProduct": ("2", "1", "2")}
_OUTPUTS, _SCALES = "0", "8"


def declines(layer: Layer) -> str | None:
    """Only these become layers that read a table. It has no batch axis, so a matrix is one row to it."""
    if layer.groups > 1 and not layer.channels // layer.groups % 8:
        return "on x86, ncnn's int8 kernel miscomputes groups of 8 outputs, or of a multiple of 8"
    if layer.kind == "conv":
        is_planar = len(layer.input.shape) == len(layer.weight.shape) == 4
        return None if is_planar else "ncnn quantizes only convolutions of images"
    samples = next(iter(layer.op.graph.inputs.values())).shape[:1]
    return None if layer.input.shape[:-1] == samples else "ncnn quantizes a linear layer only on one row a sample"


@dataclass
class Line:
    """One layer. `blobs` are the counts and names of what it reads and writes."""

    type: str
    name: str
    blobs: list[str]
    settings: dict[str, str]

    @staticmethod
    def parse(text: str) -> "Line":
        type, name, *rest = text.split()
        end = 2 + int(rest[0]) + int(rest[1])
        return Line(
            type, name, rest[:end], {key: value for key, _, value in (pair.partition("=") for pair in rest[end:])}
        )

    @property
    def is_weighted(self) -> bool:
        return self.type in _WEIGHTED

    @property
    def is_int8(self) -> bool:
        return self.is_weighted and _SCALES in self.settings

    def __str__(self) -> str:
        return " ".join([self.type, self.name, *self.blobs, *map("=".join, self.settings.items())])


@dataclass(frozen=True)
class Weight:
    """That of a node in the ONNX graph. If it is quantized, it has the reciprocals of its scales and its input's."""

    values: np.ndarray
    factors: Sequence[float] = ()
    input_factors: Sequence[float] = ()


@dataclass
class Network:
    header: list[str]
    lines: list[Line]
    tensors: bytes = field(repr=False)

    @staticmethod
    def read(param: Path, tensors: Path) -> "Network":
        magic, counts, *layers = param.read_text(encoding="utf-8").splitlines()
        return Network([magic, counts], list(map(Line.parse, layers)), tensors.read_bytes())

    @staticmethod
    def converted(graph: Path) -> "Network":
        """In float, by pnnx, from an ONNX file whose shapes are static."""
        with tempfile.TemporaryDirectory() as folder:
            kinds = ("pnnxparam", "pnnxbin", "pnnxpy", "pnnxonnx", "ncnnparam", "ncnnbin", "ncnnpy")
            command = [require("pnnx", "ncnn").EXEC_PATH, graph, "fp16=0", *(f"{kind}={kind}" for kind in kinds)]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode or not Path(folder, "ncnnparam").exists():
                last = result.stderr.strip().rpartition("\n")[2]
                raise FxqError(f"pnnx cannot convert this model for ncnn ({last}). Use other operators, or target.")
            network = Network.read(Path(folder, "ncnnparam"), Path(folder, "ncnnbin"))
        if foreign := [line.type for line in network.lines if not line.type.isalnum()]:
            raise FxqError(f"ncnn has no layer for {some(foreign)}. Use other operators there, or another target.")
        return network

    @property
    def text(self) -> str:
        return "\n".join([*self.header, *map(str, self.lines), ""])

    def quantize(self, weights: Sequence[Weight]) -> dict[str, Weight]:
        """Returns those that are now int8, by the name of their layer.

        pnnx renames every layer, but keeps their order and their weights. So a layer is known by its weight's bytes.
        """
        waiting, done, pieces, copied, start = list(weights), dict[str, Weight](), list[bytes](), 0, 0
        for line in (line for line in self.lines if line.is_weighted):
            size_key, bias_key, scales_kind = _WEIGHTED[line.type]
            alike = (weight for weight in waiting if weight.values.size == int(line.settings[size_key]))
            places = ((self.tensors.find(_FLOAT32 + weight.values.tobytes(), start), weight) for weight in alike)
            at, weight = min(
                (place for place in places if place[0] >= 0), key=lambda place: place[0], default=(0, None)
            )
            if weight is None:
                continue
            waiting = [other for other in waiting if other is not weight]
            bias_at = at + len(_FLOAT32) + weight.values.nbytes
            start = bias_at + 4 * int(line.settings[_OUTPUTS]) * int(line.settings.get(bias_key, 0))
            if weight.factors:
                scales = np.array([*weight.factors, *weight.input_factors], "<f4").tobytes()
                pieces += [self.tensors[copied:at], _INT8, _codes(weight), self.tensors[bias_at:start], scales]
                copied, line.settings[_SCALES], done[line.name] = start, scales_kind, weight
        self.tensors = b"".join([*pieces, self.tensors[copied:]])
        return done


def _codes(weight: Weight) -> bytes:
    """Padded to whole words."""
    rows = weight.values.reshape(len(weight.factors), -1) * np.array(weight.factors)[:, None]
    return rows.round().clip(-127, 127).astype(np.int8).tobytes() + bytes(-rows.size % 4)
