"""Adding nodes and stored tensors to an ONNX graph."""

import hashlib
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape
from torch import Tensor

from fxq._support.deferred import loaded

ANNOTATION = "quant_parameter_tensor_names"  # where onnx_ir keeps a value's quantization_annotation


class NodeWriter:
    """Records nodes, which then take the place of one in the graph."""

    def __init__(self, graph: ir.Graph, *, keeps_codes_apart: bool = False) -> None:
        self.graph, self._tape, self._name, self._keeps_codes_apart = graph, Tape(), "", keeps_codes_apart
        self._stored: dict[tuple[Any, ...], ir.Value] = {}

    def node(self, type: str, /, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self._outputs(type, inputs, attributes, domain)[0]

    def _outputs(self, type: str, inputs: Any, attributes: Any = None, domain: str = "", count: int = 1) -> Any:
        name = f"{self._name}/{type}"
        outputs = self._tape.op_multi_out(type, inputs, attributes, num_outputs=count, domain=domain, name=name)
        for output in outputs:
            output.name = name
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        return outputs

    def _replace(self, old: ir.Node, result: ir.Value) -> None:
        self.graph.insert_before(old, self._tape.nodes)
        self._tape = Tape()
        if not result.is_initializer() and result not in old.inputs:
            result.type, result.shape = old.outputs[0].type, old.outputs[0].shape
        old.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(old, safe=True)

    def _store(self, role: str, tensor: Tensor, dtype: ir.DataType | str = "FLOAT", name: str = "") -> ir.Value:
        """An initializer. Equal ones are one, so that shared weights stay shared."""
        dtype = ir.DataType[dtype] if isinstance(dtype, str) else dtype
        array, name = _array(tensor, dtype), f"{name or self._name}.{role}"
        owner = [name] if role == "codes" and self._keeps_codes_apart else []
        if (key := (*_key(array), *owner)) not in self._stored:
            while name in self.graph.initializers:
                name += "_"
            self._stored[key] = ir.val(name, dtype, array.shape, const_value=ir.Tensor(array, dtype, name=name))
            self.graph.register_initializer(self._stored[key])
        return self._stored[key]

    def _find(self, tensor: Tensor, dtype: ir.DataType) -> ir.Value | None:
        """The initializer that holds `tensor` already."""
        return self._stored.get(_key(_array(tensor, dtype)))

    def _annotate(self, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None = None) -> None:
        codes.meta[ANNOTATION] = {"SCALE_TENSOR": scale.name}
        if zero_point is not None:
            codes.meta[ANNOTATION]["ZERO_POINT_TENSOR"] = zero_point.name


def _array(tensor: Tensor, dtype: ir.DataType) -> np.ndarray:
    return loaded(tensor).detach().numpy().astype(dtype.numpy(), order="C")


def _key(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
