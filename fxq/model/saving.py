"""Reading saved graphs and models."""

import json

from fxq._support.files import PathLike
from fxq._support.threads import exclusively
from fxq.errors import FxqError, first_line
from fxq.execution.figures import OutputError
from fxq.ir import archive, codec
from fxq.ir.graph import Graph
from fxq.model.quantized import QuantizedModel
from fxq.targets.target import Target


@exclusively()
def load(path: PathLike) -> Graph | QuantizedModel:
    """Read what `Graph.save` or `QuantizedModel.save` wrote, onto the CPU. No code in the file is run or imported.

    Returns:
        What was saved: a graph or a model.

    Raises:
        FxqError: if the file is missing, damaged or newer than this fxq, or needs an operator that is not registered.
    """
    text, tensors = archive.read(path)
    try:
        document = json.loads(text)
        plan = document["graph"].get("plan")
        graph = codec.decode(document["graph"], tensors, Graph, plan and Target._from_data(plan["target"]))
        if "quantized" not in document:
            return graph
        model = QuantizedModel(graph, target=Target._from_data(document["quantized"]["target"]))
        model.output_errors = [OutputError(**fields) for fields in document["quantized"].get("output_errors", ())]
        model.sqnr = None if (sqnr := document["quantized"]["sqnr"]) is None else float(sqnr)
    except Exception as error:  # whatever a malformed description trips over
        cause = str(error).rstrip(".") if isinstance(error, FxqError) else first_line(error)
        raise FxqError(
            f"Cannot load {path}: {cause}. Register the operators that it needs, or save it again."
        ) from error
    return model
