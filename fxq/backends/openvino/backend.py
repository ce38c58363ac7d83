"""Its limits, and the ways around its faults."""

from pathlib import Path
from typing import Any

from fxq.backends.openvino.session import OpenVinoSession
from fxq.execution.artifacts import Session
from fxq.ir.layers import Layer
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.onnx.backend import OnnxBackend
from fxq.planning.costs import Costs

_FAR_START = -(2**31)


class OpenVino(OnnxBackend):
    _status = "run on OpenVINO"
    costs = Costs.measured(__package__)

    def widest_weights(self, layer: Layer) -> int:
        """It has no kernel for unsigned weights, and pads odd channels, which shifts the pairs."""
        target = self.target
        if not target.saturates_pairs or layer.kind == "linear" or layer.is_depthwise:
            return target.widest_weights
        is_pairable = layer.kind == "conv" and not layer.reads_pixels and layer.weight.shape[1] % 2 == 0
        return min(target.widest_weights, 8 if is_pairable else 7)

    def grid_before(self, op: Operation) -> Variable | None:
        """It would pool floats. Rounding keeps order, so it may as well come before a max pool."""
        if not op.type.startswith("max_pool") or not passes_scale(op) or op.inputs[0].quantizer:
            return None
        node = op.output.sole_consumer if op.inputs[0].sole_consumer else None
        return node.output if node and isinstance(node.quantizer, ActivationQuantizer) else None

    def steer_clear(self, graph: Any) -> None:
        """It drops a Slice from 0 before a GatherElements, and then refuses the shapes. A far start means 0 too."""
        import onnx_ir as ir  # importing the ONNX libraries takes seconds

        for node in graph.all_nodes():
            is_gathered = node.op_type == "Slice" and any(n.op_type == "GatherElements" for n in node.successors())
            if is_gathered and (starts := node.inputs[1].const_value) is not None and not starts.numpy().any():
                far = ir.node("Constant", [], {"value": ir.tensor(starts.numpy() + _FAR_START)})
                node.prepend(far)
                node.replace_input_with(1, far.outputs[0])

    def open(self, path: Path) -> Session:
        return OpenVinoSession(path)
