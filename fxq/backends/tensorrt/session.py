"""ONNX Runtime in place of TensorRT, with float16 as a GPU computes it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from fxq.execution.artifacts import FLOAT16_DB
from fxq.onnx.sessions import PlainSession


class EditedSession(PlainSession):
    """Runs a file as `edit` changes its graph. The file stays as it is."""

    def __init__(self, path: Path, edit: Callable[[Any], None]) -> None:
        self._edit = edit
        super().__init__(path)

    def _start(self, runtime: Any, path: Path, options: Any) -> Any:
        self._edit((model := ir.load(path, format="protobuf")).graph)
        NameFixPass()(model)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        return super()._start(runtime, ir.to_proto(model).SerializeToString(), options)


class Float16Session(EditedSession):
    def __init__(self, path: Path) -> None:
        super().__init__(path, self._round)

    def _round(self, graph: ir.Graph) -> None:
        if is_narrowed(graph):
            self.exact_db = FLOAT16_DB
        _round_to_float16(graph)


def is_narrowed(graph: ir.Graph) -> bool:
    """Whether it computes in float16, and does not merely take or give that type."""
    computing = (node for node in graph if node.op_type not in ("Cast", "Identity"))
    return any(result.dtype == ir.DataType.FLOAT16 for node in computing for result in node.outputs)


def _round_to_float16(graph: ir.Graph) -> None:
    """Make each float16 value round, and overflow. ONNX Runtime's CPU would pass float32 from node to node."""
    for node in [node for node in graph if node.op_type != "Cast"]:
        halves = {port: value for port, value in enumerate(node.inputs) if value and value.dtype == ir.DataType.FLOAT16}
        for port, value in halves.items():
            graph.insert_before(node, cast := ir.node("Cast", [value], {"to": ir.DataType.FLOAT}))
            node.replace_input_with(port, cast.outputs[0])
        for result in (value for value in node.outputs if halves and value.dtype == ir.DataType.FLOAT16):
            graph.insert_after(node, cast := ir.node("Cast", [result], {"to": ir.DataType.FLOAT16}))
            result.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
            cast.replace_input_with(0, result)
            cast.outputs[0].type, result.type = result.type, ir.TensorType(ir.DataType.FLOAT)
