"""The result of quantization."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import has_deferred
from fxq._support.files import PathLike
from fxq._support.internals import is_called_by_export
from fxq.analysis.summary import summarize
from fxq.api.exporting import export
from fxq.api.mirroring import Mirror
from fxq.api.targets import DEFAULT_TARGET, TargetLike, backend_for
from fxq.backends.pytorch.models import convert
from fxq.capture.skeleton import Skeleton
from fxq.errors import FxqError, some
from fxq.execution.figures import OutputError
from fxq.ir import archive, codec
from fxq.ir.graph import Graph
from fxq.modules.hollowing import HollowModel
from fxq.modules.replacing import refuse_save_pretrained, with_replaced
from fxq.numerics.quantizers import StaticQuantizer, WeightQuantizer
from fxq.planning.backend import Backend


class QuantizedModel(nn.Module):
    """Computes in PyTorch what the runtime will compute. It is called like the model that it came from.

    `fxq.quantize` makes one. So does this constructor, from a graph that was placed and calibrated. `target` is by
    default the one that it was placed for.

    Attributes:
        graph: the graph, with its quantizers and the float weights.
        target: the name of the runtime.
        output_errors: for each output and each group of its channels, the error on calibration samples.
        sqnr: the worst figure among those, in dB, if `quantize` measured them.
    """

    output_errors: Sequence[OutputError] = ()
    _skeleton: Skeleton | None = None
    _hollow: HollowModel | None = None

    def __init__(self, graph: Graph, *, target: TargetLike | None = None) -> None:
        super().__init__()
        scales = [module.scale.sum() for module in graph.modules() if isinstance(module, StaticQuantizer)]
        if scales and torch.stack(scales).isnan().any():
            raise FxqError(f"{graph.name} has quantizers without scales. Run fxq.stages.calibrate on it first.")
        if graph.plan and target is not None and backend_for(target) != graph.plan.backend:
            graph = graph._fork()  # the caller's keeps its plan
        self.graph = graph
        for module in () if has_deferred(graph) else graph.modules():
            if isinstance(module, WeightQuantizer):
                module.hold_offsets()
        graph._compiled()  # `torch.compile` could not generate the code
        if target is not None or graph.plan is None:
            self.target = DEFAULT_TARGET if target is None else target
        self.sqnr: float | None = None
        # Tools such as the transformers Trainer pick a batch's columns by the signature of `forward`.
        self.forward = functools.partial(_call, graph)
        self.forward.__signature__ = graph._signature.parameters.as_python()  # type: ignore[attr-defined]
        self.eval()

    @property
    def target(self) -> str:
        return self._backend.name

    @target.setter
    def target(self, target: TargetLike) -> None:
        self._planned._adopt(backend_for(target)._plan_for(self._planned))

    def summary(self) -> str:
        """What was quantized, what stayed float and why, and the measured error."""
        return summarize(self.graph, self.sqnr, self.output_errors)

    def export(self, path: PathLike, *, check: bool = True, **options: Any) -> None:
        """Write the target's file. A back end of your own takes the `options` of its `write`; None is no option.

        The other targets write ONNX, and take those below. Past 2 GiB, the tensors go beside the file, into one whose
        name has `.data` added.

        Args:
            path: a file or, for a transformers model, a folder: one that exists, or a name that ends in a slash. That
                also gets the configuration and the tokenizer. A model that generates is written with its cache.
            outputs: for any back end, the names of those to keep, in the file's order. What only the others need is
                left out too.
            format: "qdq" has QuantizeLinear and DequantizeLinear nodes. "encodings" and "ncnn" write a float graph,
                and beside it `.encodings`, or ncnn's `.param`, `.bin` and `.table`. By default, what the target reads.
                For a folder, "standard" keeps to the operators of ONNX itself.
            opset: 13 to 21, the default.
            sizes: fixes dynamic axes by name, such as `{"batch": 1}`. A target that needs static shapes has the
                others fixed at the first batch's.
            float_type: that of the float inputs and outputs, such as `torch.float32`. By default, the model's own.
                For TensorRT, `torch.float32` also keeps the inside of the file from becoming float16.
            tokenizer: for a folder, the tokenizer or processor to write. By default, the one that the model was
                loaded with. Pass yours if you have changed it, as by adding tokens.
            check: whether to run the file beside the simulation before it is kept.

        Raises:
            FxqError: if the model cannot be written so, the tokenizer does not fit it, or the file fails its check.
                An old file then stays.
        """
        export(
            self._backend, lambda whole: self._snapshot() if whole else (self.graph, None), path, options, check=check
        )

    def save(self, path: PathLike) -> None:
        """Write one file that `fxq.load` reads without the model's source.

        Raises:
            FxqError: if the file cannot be written, or the graph holds an operator that is not registered.
        """
        archive.write(path, *self._as_saved(*self._snapshot()))

    def convert(self) -> nn.Module:
        """A model for inference in PyTorch, which holds integer weights and runs integer kernels.

        It is an instance of the model's class, with its attributes and methods, as well as a `summary()` of its kernels
        and a `save(path)` for `fxq.load`. Of a model that was loaded, only a class of transformers is known.

        Raises:
            FxqError: if the model is on the meta device, or its class cannot be found.
        """
        return convert(*self._snapshot(), self._hollow)

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """A program that `torch.export` makes has a `graph` of its own, so there this one goes by another name."""
        start, is_exporting = f"{prefix}." if prefix else "", is_called_by_export()
        for path, module in super().named_modules(memo, prefix, remove_duplicate):
            is_hidden = is_exporting and f"{path}.".startswith(f"{start}graph.")
            yield f"{start}_held_{path.removeprefix(start)}" if is_hidden else path, module

    @property
    def _held_graph(self) -> Graph:
        return self.graph

    @property
    def _planned(self) -> Graph:
        """The graph that holds the plan."""
        return self.graph

    @property
    def _backend(self) -> Backend:
        assert self._planned.plan is not None
        return self._planned.plan.backend

    def _snapshot(self) -> tuple[Graph, Skeleton | None]:
        return self.graph, self._skeleton

    def _as_saved(self, graph: Graph, skeleton: Skeleton | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
        description, tensors = codec.encode(graph)
        quantized = {
            "sqnr": self.sqnr,
            "output_errors": list(map(dataclasses.asdict, self.output_errors)),
            "skeleton": skeleton and skeleton.as_data(),
        }
        return {"graph": description, "quantized": quantized}, tensors | dict(skeleton.tensors if skeleton else {})

    def __repr__(self) -> str:
        return self.summary()


class PartlyQuantizedModel(Mirror):
    """A copy of a model in which some submodules are quantized. It is called like the model.

    Attributes:
        model: the copy.
    """

    _never_called: Sequence[str] = ()

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        refuse_save_pretrained(model, "Save each of its `parts`, or its `state_dict()`")
        self._mirror()
        self.eval()

    @property
    def parts(self) -> dict[str, QuantizedModel]:
        """The quantized submodules by path. Each exports and saves by itself."""
        return {path: part for path, part in self.model.named_modules() if isinstance(part, QuantizedModel)}

    def summary(self) -> str:
        silent = [f"Float (calibration never called them): {some(self._never_called)}"] * bool(self._never_called)
        return "\n\n".join([*(f"{path}: {part.summary()}" for path, part in self.parts.items()), *silent])

    def convert(self) -> nn.Module:
        """A copy of the model in which each part is converted."""
        return with_replaced(self.model, {part: part.convert() for part in self.parts.values()})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def _call(graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
    return graph(*args, **kwargs)
