"""Files that give the codes of their float outputs. Each one's scale and zero point stand in the file's metadata."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor

from fxq.ir.graph import Graph
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.onnx.sessions import Session


def give_codes(model: ir.Model, graph: Graph) -> None:
    """Take away the last DequantizeLinear before each output."""
    for index, (name, variable) in enumerate(graph.outputs.items()):
        last = model.graph.outputs[index].producer()
        if isinstance(variable.quantizer, ActivationQuantizer) and last and last.op_type == "DequantizeLinear":
            codes, scale, zero_point = (own for own in last.inputs if own)
            codes.type, codes.shape = zero_point.type, last.outputs[0].shape
            model.graph.outputs[index] = codes
            for key, value in (("scale", scale), ("zero_point", zero_point)):
                model.metadata_props[f"{name}.{key}"] = repr(value.const_value.numpy().item())  # type: ignore[union-attr]


class Dequantizing:
    """A session that turns such codes into the floats that the simulation gives."""

    def __init__(self, session: Session, model: ir.Model, names: Sequence[str]) -> None:
        self._session, stated = session, model.metadata_props
        self._grids = {
            index: (float(stated[f"{name}.scale"]), float(stated[f"{name}.zero_point"]))
            for index, name in enumerate(names)
            if f"{name}.scale" in stated and f"{name}.zero_point" in stated
        }

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self._session(inputs)
        for index, (scale, zero_point) in self._grids.items():
            outputs[index] = (outputs[index].float() - zero_point) * scale
        return outputs

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        return self._session.kernels()

    def fallbacks(self) -> list[str]:
        return self._session.fallbacks()
