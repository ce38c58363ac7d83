"""Reading saved graphs and models."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxq._support.files import PathLike
from fxq._support.threads import exclusively
from fxq.api.migrations import earlier_plan
from fxq.api.quantized import QuantizedModel
from fxq.api.targets import DEFAULT_TARGET, saved_backend
from fxq.backends.pytorch import models
from fxq.capture.skeleton import Skeleton
from fxq.errors import FxqError, first_line
from fxq.execution.figures import OutputError
from fxq.ir import archive, codec
from fxq.ir.graph import Graph


@exclusively()
def load(path: PathLike) -> Any:
    """Read what `save` wrote, onto the CPU. No code in the file is run or imported.

    Returns:
        What was saved: a `Graph`, a `QuantizedModel` or a converted model.

    Raises:
        FxqError: if the file is missing, damaged or newer than this fxq, or needs an operator that is not registered.
    """
    text, tensors = archive.read(path)
    try:
        document = json.loads(text)
        if "converted" in document:
            return models.restored(document["converted"], tensors, _graph)[0]
        return _decoded(document, tensors)
    except Exception as error:  # whatever a malformed description trips over
        cause = str(error).rstrip(".") if isinstance(error, FxqError) else first_line(error)
        raise FxqError(
            f"Cannot load {path}: {cause}. Register the operators that it needs, or save it again."
        ) from error


def _graph(description: Mapping[str, Any], tensors: Mapping[str, Tensor], target: Any = None) -> Graph:
    plan = description.get("plan", {})
    backend = saved_backend(plan.get("target") or target or DEFAULT_TARGET)
    if "quantizations" in plan:
        graph = codec.decode(description, tensors, Graph, backend)
    else:
        graph = codec.decode({key: value for key, value in description.items() if key != "plan"}, tensors, Graph)
        if plan or any(op.quantizer for op in graph.operations.values()):
            graph._adopt(earlier_plan(graph, description, backend))
    return graph


def _decoded(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Graph | QuantizedModel:
    quantized = document.get("quantized")
    target = (quantized or {}).get("target")  # before version 5, it stood beside the plan, and could be another
    graph = _graph(document["graph"], tensors, target)
    if quantized is None:
        return graph
    model = QuantizedModel(graph, target=target and saved_backend(target))
    model.output_errors = [OutputError(**fields) for fields in quantized.get("output_errors", ())]
    model.sqnr = None if (sqnr := quantized["sqnr"]) is None else float(sqnr)
    model._skeleton = Skeleton.from_data(quantized.get("skeleton"), tensors)
    return model
