"""Writing an ONNX file with the sizes, types and opset that the user asks for."""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from fxq.errors import FxqError
from fxq.ir.float32 import with_float_interface
from fxq.ir.graph import Graph
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.onnx import opsets, side_files
from fxq.onnx.dialect import Dialect
from fxq.onnx.onnx_model import build_model, save_model
from fxq.onnx.reading import write_side_file

SideFiles = Callable[[ir.Model, side_files.FloatLowering], Mapping[str, bytes]]  # their content, by suffix


def write_onnx(graph: Graph, backend: Dialect, path: Path, opset: int, describe: SideFiles | None = None) -> ir.Model:
    """With Q and DQ nodes or, if side files `describe` the quantization, as a float graph."""
    (side_files.check_describable if describe else _check_rounding)(graph)
    opsets.check_opset(graph, opset, has_qdq=not describe)
    model, lowering = build_model(graph, backend, opset, has_qdq=not describe)
    for suffix, content in describe(model, lowering).items() if describe else ():
        write_side_file(model, path.with_suffix(suffix), content)
    save_model(model, path)
    if opset < opsets.LOWEST_TRANSLATED:
        opsets.check_downgraded(path, opset)
    return model


def with_interface(graph: Graph, backend: Dialect, sizes: Mapping[str, int], float_type: torch.dtype | None) -> Graph:
    """The graph, or a fork of it, with the inputs and outputs that its file has."""
    if float_type is not None and graph._has_integer_outputs:
        raise FxqError("This model has integer outputs. Leave out float_type.")
    graph = graph if float_type is None else with_float_interface(graph, float_type)
    fixed = graph._signature.dynamic_sizes if backend.target.static_graph else {}
    signature = graph._signature.with_sizes({**fixed, **sizes})
    if signature != graph._signature:
        graph = graph._fork()
        graph._signature = signature
    return graph


def _check_rounding(graph: Graph) -> None:
    for module in graph.modules():
        if isinstance(module, ActivationQuantizer) and module.format.rounding != "half_even":
            raise FxqError(
                f"QuantizeLinear rounds half to even, not {module.format.rounding}. Export with format='encodings', "
                "whose side file holds the mode."
            )
