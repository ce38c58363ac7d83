"""Files that give the codes of their float outputs. Each one's scale and zero point stand in the file's metadata."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from torch import Tensor

from fxq.execution.comparing import Run
from fxq.ir.graph import Graph
from fxq.numerics.quantizers import ActivationQuantizer

Grids = Mapping[int, tuple[float, float]]


def give_codes(model: ir.Model, graph: Graph) -> None:
    """Take away the last DequantizeLinear before each output."""
    for index, (name, variable) in enumerate(graph.outputs.items()):
        last = model.graph.outputs[index].producer()
        if isinstance(variable.quantizer, ActivationQuantizer) and last and last.op_type == "DequantizeLinear":
            codes, scale, zero_point = filter(None, last.inputs)
            codes.type, codes.shape = zero_point.type, last.outputs[0].shape
            model.graph.outputs[index] = codes
            for key, value in (("scale", scale), ("zero_point", zero_point)):
                model.metadata_props[f"{name}.{key}"] = repr(value.const_value.numpy().item())  # type: ignore[union-attr]


def output_grids(model: ir.Model) -> Grids:
    """The scale and zero point of each output that gives codes, by its index."""
    stated, names = model.metadata_props, (value.name for value in model.graph.outputs)
    found = ((stated.get(f"{name}.scale"), stated.get(f"{name}.zero_point")) for name in names)
    return {index: (float(scale), float(zero)) for index, (scale, zero) in enumerate(found) if scale and zero}


def dequantizing(run: Run, grids: Grids) -> Run:
    """Turns such codes into the floats that the simulation gives."""

    def in_floats(inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = list(run(inputs))
        for index, (scale, zero_point) in grids.items():
            outputs[index] = (outputs[index].float() - zero_point) * scale
        return outputs

    return in_floats
