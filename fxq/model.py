"""The result of quantization."""

import functools
from typing import Any

from torch import nn

from fxq._files import PathLike
from fxq.analysis.summary import summarize
from fxq.errors import FxqError
from fxq.ir import archive, codec
from fxq.ir.graph import Graph
from fxq.numerics.quantizers import GridQuantizer
from fxq.targets.runtimes import target_from


class QuantizedModel(nn.Module):
    """Computes in PyTorch what the runtime will compute. It is called like the model that it came from.

    `fxq.quantize` makes one. So does this constructor, from a graph that was placed and calibrated for `target`.

    Attributes:
        graph: the graph, with its quantizers and the float weights.
        target: the name of the runtime.
        sqnr: the output's signal-to-noise ratio on calibration samples, in dB, if `quantize` measured it.
    """

    def __init__(self, graph: Graph, *, target: str = "onnxruntime") -> None:
        super().__init__()
        if any(isinstance(module, GridQuantizer) and module.scale.isnan().any() for module in graph.modules()):
            raise FxqError(f"{graph.name} has quantizers without scales. Run fxq.stages.calibrate on it first.")
        self.graph = graph
        self.target = target_from(target).name
        self.sqnr: float | None = None
        # Tools such as the transformers Trainer pick a batch's columns by the signature of `forward`.
        self.forward = functools.partial(_call, graph)
        self.forward.__signature__ = graph._signature.parameters.as_python()  # type: ignore[attr-defined]
        self.eval()

    def summary(self) -> str:
        """What was quantized, what stayed float and why, and the measured error."""
        return summarize(self.graph, target_from(self.target), self.sqnr)

    def export(self, path: PathLike) -> None:
        """Write QDQ ONNX. Past 2 GiB, the tensors go beside it, into a file whose name has `.data` added."""
        from fxq.export.onnx_file import write_onnx  # importing the ONNX libraries takes seconds

        write_onnx(self.graph, target_from(self.target), path)

    def save(self, path: PathLike) -> None:
        """Write one file that `fxq.load` reads without the model's source."""
        description, tensors = codec.encode(self.graph)
        archive.write(path, {"graph": description, "quantized": {"target": self.target, "sqnr": self.sqnr}}, tensors)

    def __repr__(self) -> str:
        return self.summary()


class PartlyQuantizedModel(nn.Module):
    """A copy of a model in which some submodules are quantized. It is called like the model.

    Attributes:
        model: the copy.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    @property
    def parts(self) -> dict[str, QuantizedModel]:
        """The quantized submodules by path. Each exports and saves by itself."""
        return {path: part for path, part in self.model.named_modules() if isinstance(part, QuantizedModel)}

    def summary(self) -> str:
        return "\n\n".join(f"{path}: {part.summary()}" for path, part in self.parts.items())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def _call(graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
    return graph(*args, **kwargs)
