"""What a runtime needs of an ONNX file beyond the standard."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.onnx.chip import Chip
from fxq.onnx.sessions import PlainSession
from fxq.planning.backend import Backend


class Dialect(Backend):
    """All that the writer, and its check, ask of a back end. These defaults follow ONNX to the letter."""

    target: Chip
    runs_in_onnxruntime = False  # which otherwise only stands in, and whose own operators are then not to be had
    _packs_weights = False  # integer kernels take narrow values only when they are stored in 8 bits
    folds_casts = False  # whether it computes Cast and Mul of stored tensors at load, but DequantizeLinear at each call
    ties_grids_to_names = False  # whether equal codes of two tensors would take one scale, if they were stored once
    barrier: str | None = None  # an identity that it does not see through, and so fuses nothing across

    def stored_format(self, format: Format) -> Format:
        """How an activation's codes are written."""
        return format

    def guarded_inputs(self, op: Operation) -> list[Variable]:
        """Those of a float operation that need a barrier if they are quantized."""
        return []

    def grid_before(self, op: Operation) -> Variable | None:
        """A later value whose quantizer is to be written before `op` as well."""
        return None

    def takes_float_bias(self, shape: Any) -> bool:
        """Whether a matrix product whose input has this ONNX shape is better off without an integer bias."""
        return False

    def steer_clear(self, graph: Any) -> None:
        """Change an ONNX graph with quantizers where the runtime would run it wrongly or slowly."""

    def adapt(self, graph: Graph, model: Any, path: Path, float_type: Any) -> None:
        """Fit the file at `path`, which holds `model`, to its arithmetic. By ONNX's rules it is then a little off."""

    def is_as_built(self, model: Any) -> bool:
        """Whether `adapt` has surely left a file's model alone."""
        return True

    def checking_session(self, path: Path) -> Session:
        """The one that `export` checks a file in. It needs nothing but ONNX Runtime."""
        return PlainSession(path)

    @abstractmethod
    def in_standard_operators(self, graph: Graph) -> "Dialect":
        """The back end to write with, so that the file holds no runtime's own kernel for packed weights."""
